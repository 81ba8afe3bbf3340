"""Images and masks as an mmsegmentation data set, read through QD4V's own readers."""

import copy
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from mmengine.dataset import BaseDataset, InfiniteSampler
from mmseg.registry import DATA_SAMPLERS, DATASETS
from mmseg.utils import dataset_aliases, get_classes, get_palette

from qd4v_core.data.finding.words import SPLITS
from qd4v_core.errors import InputError, all_at_once, require
from qd4v_dense.data.masks.class_lists import find_class_list
from qd4v_dense.data.masks.data import SETTINGS, examine, layout_of, settled_labels
from qd4v_dense.data.masks.layouts import AS_FIRST_RELEASED, Found, Layout, Pair
from qd4v_dense.seg.data.registered import read_layout

PARTS = ("fit", "held_out", "report")

# While a command holds its data set open, its data loaders need not read the files' lists again.
_open: WeakValueDictionary[str, Found] = WeakValueDictionary()


def open_data(settings: Mapping[str, Any]) -> Found:
    layout = layout_of(settings)
    found = _open[_key(layout)] = read_layout(layout)
    return found


def _key(layout: Layout) -> str:
    return json.dumps(asdict(layout), default=str)


def with_named_classes(settings: Mapping[str, Any], found: Found) -> dict[str, Any]:
    """``classes`` may be the name of one of mmsegmentation's lists."""
    given = {key: value for key, value in settings.items() if value is not None}
    if _has_ade20k_classes(given, found):
        given.setdefault("palette", get_palette("ade20k"))
    if isinstance(name := given.get("classes"), str) and not Path(name).is_file():
        known = any(name in aliases for aliases in dataset_aliases.values())
        expected = f"a list, a file, or one of {list(dataset_aliases)}"
        require(known, "dataset.classes", name, expected)
        given["classes"] = [label.strip() for label in get_classes(name)]
        given.setdefault("palette", get_palette(name))
    return given


def _has_ade20k_classes(given: Mapping[str, Any], found: Found) -> bool:
    """Whether the classes will be ADE20k's 150, which mmsegmentation has colours for."""
    known = found.known
    if known is None or (known.name, known.certain, len(known.classes)) != ("ADE20k", True, 150):
        return False
    changed = given.keys() & {"classes", "mask_values"} or given.get("ignore_index", 0) != 0
    return not changed and find_class_list(found.tree) is None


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
        if (labels := settled_labels(settings)) is not None:  # as they are in a run's config
            settings = {**AS_FIRST_RELEASED, **settings}
        self.layout = layout_of(settings)
        if labels is None:
            with all_at_once():
                found = read_layout(self.layout)
                labels, _ = examine(found, found.splits, with_named_classes(settings, found), False)
        self.labels = labels
        super().__init__(
            metainfo={"classes": list(self.labels.classes), "palette": list(self.labels.palette)},
            pipeline=list(pipeline),
            test_mode=part != "fit",
            lazy_init=lazy_init,
            serialize_data=False,  # which would collect all garbage, for a third of a second
        )

    def load_data_list(self) -> list[dict[str, Any]]:
        found = _open.get(_key(self.layout)) or read_layout(self.layout)
        if self.part in SPLITS and self.part not in found.splits:
            raise InputError(f"{self.layout.root} has no {self.part} split. Name another part.")
        pairs = (
            found.splits[self.part] if self.part in SPLITS else getattr(found.parts(), self.part)
        )
        return _entries(pairs)

    def of(self, pairs: Sequence[Pair]) -> "QDSegDataset":
        """With these images in place of its own, as a fold needs."""
        other = copy.copy(self)
        other.data_list = _entries(pairs)
        return other

    def prepare_data(self, idx: int | tuple[int, int]) -> Any:
        if isinstance(idx, tuple):  # from a QDSampler. Transforms draw from the global generators.
            idx, seed = idx
            random.seed(seed)
            np.random.seed(seed)
        return self.pipeline({**self.get_data_info(idx), "labels": self.labels, "seg_fields": []})


def _entries(pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    return [
        {"img_path": str(image), "seg_map_path": str(mask), "shapes": shapes}
        for image, mask, shapes in pairs
    ]


@DATA_SAMPLERS.register_module()
class QDSampler(InfiniteSampler):
    """Gives a `QDSegDataset` a seed with each index. A view then depends only on its place in the
    stream: not on the workers, the number of processes, or whether the run was resumed.
    """

    def _infinite_indices(self) -> Iterator[tuple[int, int]]:
        seeds = random.Random(self.seed)
        return ((index, seeds.getrandbits(32)) for index in super()._infinite_indices())
