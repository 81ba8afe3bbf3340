"""One process's training batches. Where views recur, the frozen layers' maps are kept."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from qd4v_core.models.bank import Bank
from qd4v_core.models.features import Maps
from qd4v_core.parallel.lanes import side_by_side
from qd4v_core.progress import progress
from qd4v_core.storage.feature_store import FeatureStore
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.data.schedule import NONE_LATE, Late, View, ViewSchedule
from qd4v_dense.det.data.views import Input, ViewReader
from qd4v_dense.det.rcnn import QDRCNN

_WORTH_KEEPING = 1.5  # times that a process will see each view
_MEASURED = 4  # batches, whose maps' statistics standardise all the others


class Batches:
    """From the iteration `first` on. The first `room` images' views are kept. The rest are made
    again whenever they are shown, with the same result.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: QDRCNN,
        truths: Sequence[GroundTruth],
        first: int = 0,
        bank: Bank | None = None,
        late: Late = NONE_LATE,
    ) -> None:
        self.cfg, self.model, self.first = cfg, model, first
        self.schedule = ViewSchedule(cfg, truths, late)
        self.reader = ViewReader(cfg, self.schedule)
        recurs = self.schedule.repeats / comm.get_world_size() >= _WORTH_KEEPING
        self.keeps = (recurs or cfg.QD4V.VIEWS > 0) and cfg.MODEL.BACKBONE.FREEZE_AT >= 4
        self.room = self._room() if self.keeps else 0
        self.kept: dict[View, Input] = {}
        self.bank = bank if bank is not None and self.keeps else Bank(FeatureStore.named(None))

    def extract(self) -> None:
        """Makes the maps that are to be kept, image by image."""
        first = (view for batch in range(_MEASURED) for view in self.schedule.views(batch))
        self.model.measure(self.reader.read(first, 0), self.bank.rounded)
        if views := self.to_keep():
            entries, device = self._read(views), self.model.device
            with side_by_side(self._with_maps, entries, device, _pixels_of) as made:
                self.kept.update(zip(progress(views, "Extracting"), made, strict=True))

    def _frozen_maps(self, entry: Input) -> Maps:
        """Those that become bytes anyway take half the room in the cache."""
        compute = self.bank.exact if self.model.quantiser is None else self.bank.rounded
        return self.model.frozen_maps(entry, compute)

    def to_keep(self) -> list[View]:
        shown = (view for batch in self._views() for view in batch) if self.room else ()
        return sorted(dict.fromkeys(x for x in shown if x.image < self.room), key=lambda x: x.image)

    def __iter__(self) -> Iterator[list[Input]]:
        loaded = self._read(x for batch in self._views() for x in batch if x not in self.kept)
        for views in self._views():
            yield [self.kept.get(view) or self._with_maps(next(loaded)) for view in views]

    def first_views(self, count: int) -> Iterator[Input]:
        """Of the first so many images, with their ``maps``."""
        for view in map(self.schedule.first_view, range(count)):
            if view in self.kept:
                yield self.kept[view]
            else:
                (entry,) = self.reader.read([view], 0)
                yield {**entry, "maps": self._frozen_maps(entry)}

    def _views(self) -> Iterator[list[View]]:
        for iteration in range(self.first, self.cfg.SOLVER.MAX_ITER):
            yield self.schedule.views(iteration)[comm.get_rank() :: comm.get_world_size()]

    def _read(self, views: Iterable[View]) -> Iterator[Input]:
        on_cpu = self.model.device.type == "cpu"
        return self.reader.read(views, 0 if on_cpu else self.cfg.DATALOADER.NUM_WORKERS)

    def _with_maps(self, entry: Input) -> Input:
        if not self.keeps:
            return entry
        shape_only = torch.zeros(()).expand(entry["image"].shape)
        return {**entry, "maps": self._frozen_maps(entry), "image": shape_only}

    def _room(self) -> int:
        schedule, side = self.schedule, self.model.size_divisor
        maps = self.model.frozen_maps({"image": torch.zeros(3, side, side, dtype=torch.uint8)})
        each_block = sum(x.numel() * x.element_size() for x in maps.values())
        sizes = (map(schedule.size_of, schedule.views_of(i)) for i in range(len(schedule.truths)))
        blocks = np.cumsum([np.ceil(np.divide(list(x), side)).prod(axis=1).sum() for x in sizes])
        return int((blocks * each_block <= self.cfg.QD4V.KEEP_GB * 1e9).sum())


def _pixels_of(entry: Input) -> int:
    return entry["image"][0].numel()
