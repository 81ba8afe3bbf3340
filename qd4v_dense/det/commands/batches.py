"""One process's training batches. Where views recur, the frozen layers' maps are kept."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.utils import comm

from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.commands.views import Input, View, ViewReader, ViewSchedule
from qd4v_dense.det.rcnn import QDRCNN

_WORTH_KEEPING = 1.5  # times that a process will see each view


class Batches:
    """The first `room` images' views are kept. The rest are made again, with the same result."""

    def __init__(self, cfg: CfgNode, model: QDRCNN, truths: Sequence[GroundTruth]) -> None:
        self.cfg, self.model, self.first = cfg, model, 0
        self.schedule, self.reader = ViewSchedule(cfg, truths), ViewReader(cfg, truths)
        recurs = self.schedule.repeats / comm.get_world_size() >= _WORTH_KEEPING
        self.keeps = recurs and cfg.MODEL.BACKBONE.FREEZE_AT >= 4
        self.room = self._room() if self.keeps else 0
        self.kept: dict[View, Input] = {}

    def __iter__(self) -> Iterator[list[Input]]:
        """From the iteration `first`, as it stands when the first batch is asked for."""

        def to_read() -> Iterator[View]:
            # The workers run ahead of the loop below, so this foresees what will have been kept.
            kept = set(self.kept)
            for view in (view for batch in self._views() for view in batch):
                if view not in kept:
                    yield view
                if view.image < self.room:
                    kept.add(view)

        workers = 0 if self.model.device.type == "cpu" else self.cfg.DATALOADER.NUM_WORKERS
        loaded = self.reader.read(to_read(), workers)
        for views in self._views():
            yield [self.kept.get(view) or self._prepare(view, next(loaded)) for view in views]

    def _views(self) -> Iterator[list[View]]:
        for iteration in range(self.first, self.cfg.SOLVER.MAX_ITER):
            yield self.schedule.views(iteration)[comm.get_rank() :: comm.get_world_size()]

    def _prepare(self, view: View, entry: Input) -> Input:
        if self.keeps:
            entry["maps"] = self.model.frozen_maps(entry)
        if view.image < self.room:
            self.kept[view] = entry
        return entry

    def _room(self) -> int:
        schedule, longest = self.schedule, self.cfg.INPUT.MAX_SIZE_TRAIN
        side = self.model.size_divisor
        block = torch.zeros(3, side, side, dtype=torch.uint8)
        tensors = [block, *self.model.frozen_maps({"image": block}).values()]
        each_block = sum(x.numel() * x.element_size() for x in tensors) * 2 ** sum(schedule.flips)
        shapes = [
            [ResizeShortestEdge.get_output_shape(*t.size, s, longest) for s in set(schedule.sides)]
            for t in schedule.truths
        ]
        blocks = np.ceil(np.array(shapes) / side).prod(axis=2).sum(axis=1)
        return int((blocks.cumsum() * each_block <= self.cfg.QD4V.KEEP_GB * 1e9).sum())
