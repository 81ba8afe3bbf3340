"""Pictures and masks as an mmsegmentation data set, read through QD4V's own readers."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset, InfiniteSampler
from mmseg.registry import DATA_SAMPLERS, DATASETS
from mmseg.utils import dataset_aliases, get_classes, get_palette

from qd4v_dense.labels import Labels
from qd4v_dense.layouts import Layout
from qd4v_dense.masks import default_palette
from qd4v_dense.splits import SPLITS
from qd4v_pretrain.errors import InputError, require
from qd4v_pretrain.text_files import read_lines

PARTS = ("fit", "held_out", "report")
SETTINGS = [entry.name for entry in (*fields(Layout), *fields(Labels))]


def describe(settings: Mapping[str, Any]) -> tuple[Layout, Labels]:
    """What a config's ``dataset`` section says, with the classes and palette filled in."""
    given = {key: value for key, value in settings.items() if value is not None}
    if "root" not in given:
        raise InputError("No data set is named. Pass --data, or set dataset.root.")
    layout = Layout(**{f.name: given[f.name] for f in fields(Layout) if f.name in given})
    if "classes" not in given:
        layout.folders()
        listing = Path(layout.root) / "classes.txt"
        if not listing.is_file():
            raise InputError(
                f"{listing} does not exist. Write one class name on each line, in the order of "
                "the values in the masks, or pass a config that sets dataset.classes."
            )
        given["classes"] = read_lines(listing)
    if isinstance(name := given["classes"], str):
        known = any(name in aliases for aliases in dataset_aliases.values())
        require(known, "dataset.classes", name, f"a list, or one of {list(dataset_aliases)}")
        given["classes"] = [label.strip() for label in get_classes(name)]
        given.setdefault("palette", get_palette(name))
    for key in ("classes", "palette", "mask_values"):
        value = given.get(key, [])
        require(isinstance(value, list | tuple), f"dataset.{key}", value, "a list")
    given.setdefault("palette", default_palette(len(given["classes"])))
    return layout, Labels(**{f.name: given[f.name] for f in fields(Labels) if f.name in given})


@DATASETS.register_module()
class QDSegDataset(BaseDataset):
    """One part of a data set.

    Args:
        part: ``'fit'``, ``'held_out'`` or ``'report'``, or a whole split by its name.
        settings: The keys of a config's ``dataset`` section.
    """

    def __init__(
        self,
        part: str,
        pipeline: Sequence[Mapping[str, Any]] = (),
        lazy_init: bool = False,
        **settings: Any,
    ) -> None:
        require(part in PARTS + SPLITS, "dataset.part", part, f"one of {PARTS + SPLITS}")
        for key in settings:
            require(key in SETTINGS, "dataset", key, f"a key among {SETTINGS}")
        self.part = part
        self.layout, self.labels = describe(settings)
        super().__init__(
            metainfo={"classes": list(self.labels.classes), "palette": list(self.labels.palette)},
            pipeline=list(pipeline),
            test_mode=part != "fit",
            lazy_init=lazy_init,
        )

    def load_data_list(self) -> list[dict[str, Any]]:
        whole = self.part in SPLITS
        pairs = self.layout.pairs(self.part) if whole else getattr(self.layout.parts(), self.part)
        return [{"img_path": str(pair.picture), "seg_map_path": str(pair.mask)} for pair in pairs]

    def prepare_data(self, idx: int | tuple[int, int]) -> Any:
        if isinstance(idx, tuple):  # from a QDSampler. Transforms draw from the global generators.
            idx, seed = idx
            random.seed(seed)
            np.random.seed(seed)
        return self.pipeline({**self.get_data_info(idx), "labels": self.labels, "seg_fields": []})


@DATA_SAMPLERS.register_module()
class QDSampler(InfiniteSampler):
    """Gives a `QDSegDataset` a seed with each index. A view then depends only on its place in the
    stream: not on the workers, the number of processes, or whether the run was resumed.
    """

    def _infinite_indices(self) -> Iterator[tuple[int, int]]:
        seeds = random.Random(self.seed)
        return ((index, seeds.getrandbits(32)) for index in super()._infinite_indices())
