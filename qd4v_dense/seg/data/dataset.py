"""Images and masks as an mmsegmentation data set, read through QD4V's own readers."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset, InfiniteSampler
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmseg.registry import DATA_SAMPLERS, DATASETS

from qd4v_core.data.finding.words import SPLITS
from qd4v_core.errors import InputError, all_at_once, require
from qd4v_core.storage.upgrades import upgraded_config
from qd4v_dense.data.masks.data import SETTINGS, examine, settled_labels
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.task.config_files import copied
from qd4v_dense.pixels.task.data import open_data, with_named_classes

PARTS = ("fit", "held_out", "report")


@DATASETS.register_module()
class QDSegDataset(BaseDataset):
    """One part of a data set.

    Args:
        part: ``'fit'``, ``'held_out'`` or ``'report'``, or a whole split by its name.
        pairs: Its images and masks, where a command has listed them already.
        settings: The keys of a config's ``dataset`` section.
    """

    def __init__(
        self,
        part: str,
        pipeline: Sequence[Mapping[str, Any]] = (),
        lazy_init: bool = False,
        pairs: Sequence[Pair] | None = None,
        **settings: Any,
    ) -> None:
        require(part in PARTS + SPLITS, "dataset.part", part, f"one of {PARTS + SPLITS}")
        if (labels := settled_labels(settings)) is not None:  # as they are in a run's config
            stored = upgraded_config({"dataset": settings, "pipeline": list(pipeline)})
            settings, pipeline = stored["dataset"], stored["pipeline"]
        for key in settings:
            require(key in SETTINGS, "dataset", key, f"a key among {SETTINGS}")
        if labels is None:
            with all_at_once():
                found = open_data(settings).found
                labels, _ = examine(found, found.splits, with_named_classes(settings, found), False)
        self.part = part
        self.pairs = pairs
        self.settings = settings
        self.labels = labels
        super().__init__(
            metainfo={"classes": list(labels.classes), "palette": list(labels.palette)},
            pipeline=list(pipeline),
            test_mode=part != "fit",
            lazy_init=lazy_init,
            serialize_data=False,  # which would collect all garbage, for a third of a second
        )

    def load_data_list(self) -> list[dict[str, Any]]:
        return [
            {"img_path": str(image), "seg_map_path": str(mask), "shapes": shapes}
            for image, mask, shapes in (self._listed() if self.pairs is None else self.pairs)
        ]

    def _listed(self) -> Sequence[Pair]:
        data = open_data(self.settings)
        if self.part in PARTS:
            return getattr(data.divide(), self.part)
        if self.part not in data.splits:
            raise InputError(f"{data.layout.root} has no {self.part} split. Name another part.")
        return data.splits[self.part]

    def prepare_data(self, idx: int | tuple[int, int]) -> Any:
        if isinstance(idx, tuple):  # from a QDSampler. Transforms draw from the global generators.
            idx, seed = idx
            random.seed(seed)
            np.random.seed(seed)
        return self.pipeline({**self.get_data_info(idx), "labels": self.labels, "seg_fields": []})


def loader_of(
    section: Mapping[str, Any], pairs: Sequence[Pair], seed: int | None = 0, *more: Any, **rest: Any
) -> Any:
    """A config's data loader, with these images. Left to find a `seed`, its sampler would wait for
    the other processes.
    """
    with DefaultScope.overwrite_default_scope("mmseg"):
        dataset = DATASETS.build({**copied(section["dataset"]), "pairs": pairs})
        return Runner.build_dataloader({**section, "dataset": dataset}, seed, *more, **rest)


@DATA_SAMPLERS.register_module()
class QDSampler(InfiniteSampler):
    """Gives a `QDSegDataset` a seed with each index. A view then depends only on its place in the
    stream: not on the workers, the number of processes, or whether the run was resumed.
    """

    def _infinite_indices(self) -> Iterator[tuple[int, int]]:
        seeds = random.Random(self.seed)
        return ((index, seeds.getrandbits(32)) for index in super()._infinite_indices())
