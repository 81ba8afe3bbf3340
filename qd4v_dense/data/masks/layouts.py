"""Pairs a segmentation data set's images with their masks or polygons, split by split."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qd4v_core.data.decoding.bands import require_bands
from qd4v_core.data.decoding.frames import DRAWN_ON
from qd4v_core.data.finding.parts import MASKS, joined_splits, parts_of
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.readings import require_one_reading
from qd4v_core.data.finding.tree import Tree, folder_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.labels.label_files import identify
from qd4v_core.data.labels.unread import name_unread, no_labels
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import Paired, Pairing, pair_files, split_pairs
from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import HELD_OUT, HELD_OUT_LIMITS, Splitter, require_splits
from qd4v_core.data.split_records import BY_CONTENT, SPLIT_BY
from qd4v_core.errors import InputError, NoLabelsError
from qd4v_core.progress import log
from qd4v_core.settings import checked, setting
from qd4v_dense.data.boxes.empty_images import without_unlabelled
from qd4v_dense.data.boxes.layouts import OUTLINED, BoxData, read_annotations
from qd4v_dense.data.boxes.poses import advice_on_points
from qd4v_dense.data.boxes.read_as import COORDINATES, EMPTY_IMAGES, ReadAs
from qd4v_dense.data.boxes.records import RECTANGLES, Labelled
from qd4v_dense.data.masks.class_lists import Legend, find_legends
from qd4v_dense.data.masks.files import read_mask
from qd4v_dense.data.masks.known_sets import Known, recognise
from qd4v_dense.data.masks.polygons import Painting, paint
from qd4v_dense.data.masks.refusals import (
    require_images,
    require_masks_to_learn_from,
    require_no_doubtful_masks,
    require_no_further_views,
    unpaired,
)

LAYOUTS = ("auto", "masks", *OUTLINED)
_CVATS_LIST = r"label_?map\.txt|label_colors\.txt"


class Pair(NamedTuple):
    """With `shapes`, classes go by name: those of the shapes in the file `mask`, or a legend's."""

    image: Path
    mask: Path
    shapes: Labelled | Legend | None = None

    def by_name(self, drawn_on: str) -> Painting:
        if isinstance(self.shapes, Legend):
            return Painting(*self.shapes.read(self.mask, self.image, drawn_on), Counter())
        assert self.shapes is not None
        return paint(self.shapes, drawn_on)


@dataclass(frozen=True)
class Found:
    layout: Layout
    tree: Tree
    splits: dict[str, list[Pair]]
    known: Known | None

    def parts(self) -> Parts[Pair]:
        return self.splitter.divide(self.splits)

    @property
    def splitter(self) -> Splitter[Pair]:
        return Splitter(
            self.tree.root,
            fraction=self.layout.held_out,
            seed=self.layout.seed,
            by=self.layout.split_by,
            groups=self.layout.groups,
            folds=self.layout.folds,
            earlier=self.layout.earlier_runs,
        )


@dataclass(frozen=True)
class Layout:
    """`images` and `masks` are `Patterns` under `root`. One that is left out is found.

    `split_names` gives a split's folder name where that is not train, val or test. `registered` has
    each split's configs of mmsegmentation's data sets, which that plugin lists in place of `read`.
    """

    root: str
    layout: str = setting("auto", choices=LAYOUTS)
    images: str | None = None
    masks: str | None = None
    image_suffix: str = ""
    mask_suffix: str = ""
    splits: Sequence[str] = SPLITS
    split_names: dict[str, str] = setting({})
    held_out: float = setting(HELD_OUT, **HELD_OUT_LIMITS)
    seed: int = 0
    drawn_on: str = setting("auto", choices=DRAWN_ON)
    bands: Sequence[int] | None = None
    registered: dict[str, list[dict[str, Any]]] = setting({})
    split_by: str = setting(BY_CONTENT, choices=SPLIT_BY)
    groups: str | None = None
    folds: int = 0
    earlier_runs: Sequence[str] = ()  # that the model starts from, whose images are not scored
    scribbles: bool | Literal["auto"] = "auto"
    empty_images: str = setting("auto", choices=EMPTY_IMAGES)
    coordinates: str = setting("auto", choices=COORDINATES)
    numbers: str = setting("auto", choices=("auto", "classes", "objects"))

    def __post_init__(self) -> None:
        require_splits("dataset.splits", self.splits)
        require_bands("dataset.bands", self.bands)
        for split in self.split_names:
            checked("dataset.split_names", split, str, " in its keys", choices=SPLITS)
        if self.registered and (self.images or self.masks):
            raise InputError("A registered data set lists its own files. Leave out the patterns.")

    @property
    def patterns(self) -> Patterns:
        images = _with_suffix(self.images, self.image_suffix)
        return Patterns(images, _with_suffix(self.masks, self.mask_suffix), self.split_names)

    def has_its_files(self) -> bool:
        """Whether each pattern names some."""
        return self.patterns.if_found(folder_of(Path(self.root))) == self.patterns

    def read(self, tree: Tree | None = None) -> Found:
        """`tree` is that around `root`, if it has been listed already."""
        root = Path(self.root)
        pairing = None
        if not (root.is_dir() or _may_label(root)) or not self.has_its_files():
            raise NoLabelsError(self._not_found())
        tree = tree or Tree.around(root, self.patterns)
        given = tree.patterns.masks is not None
        if root.is_dir() and self.layout in ("auto", "masks"):
            layout = self
            if (known := recognise(tree)) is not None and not given:
                splits = [name for name in self.splits if name in known.splits]
                layout = replace(self, splits=splits, **known.layout)
                if known.layout and layout.has_its_files():
                    tree = Tree(root, patterns=layout.patterns)
            is_free = self.layout == "auto" and tree.patterns.masks is None
            first, *others = parts_of(tree, (MASKS, *OUTLINED)) if is_free else [tree]
            pairing = pair_files(*first.images_and_masks())
            if pairing.labels and (given or not _are_segment_ids(first, pairing)):
                require_one_reading(first)
                require_masks_to_learn_from(first, pairing)
                require_no_further_views(first, pairing)
                rounds = [self._read_round(other) for other in others]
                masks = layout._read_masks(first, pairing, alone=not any(rounds))
                return Found(self, tree, joined_splits([masks, *rounds]), known)
        if not given and (shapes := self._read_shapes(tree, root)) is not None:
            return Found(self, tree, shapes, None)
        if pairing and pairing.strays and not pairing.labels:
            raise unpaired(tree)
        require_images(tree)
        require_no_doubtful_masks(tree)
        raise no_labels(tree, self._not_found())

    def _read_masks(self, tree: Tree, pairing: Pairing, alone: bool) -> dict[str, list[Pair]]:
        image, mask = next(iter(pairing.labels.items()))
        shown = [os.path.relpath(path, tree.root) for path in (image, mask.path)]
        log.info(f"Reading {tree.root} as images and masks, such as {shown[0]} and {shown[1]}.")
        found = split_pairs(tree.root, pairing, find_lists(tree, True), self.splits, "mask")
        found = _without_unlabelled_masks(found, tree, self.empty_images)
        if tree.patterns.masks is None:
            name_unread(tree, pairing.accounted_for())
        legends = find_legends(tree, {x.path.parent for x in pairing.labels.values()}, alone)
        if any(legend.values is None for legend in legends.values()):
            log.info("The lists of classes disagree, so each names the masks in its own folder.")
        return {
            split: [
                Pair(x, mask, legends.get(mask.parent)) for x, mask in pairs if mask is not None
            ]
            for split, pairs in found.items()
        }

    def _read_round(self, part: Tree) -> dict[str, list[Pair]]:
        """The shapes of a folder that lies beside masks. It may have only boxes."""
        with suppress(NoLabelsError):
            if (shapes := self._read_shapes(part, part.root)) is not None:
                return shapes
        name_unread(part, ())
        return {}

    def _read_shapes(self, tree: Tree, source: Path) -> dict[str, list[Pair]] | None:
        kinds = [name for name in OUTLINED if self.layout in ("auto", name)]
        read_as = ReadAs(self.empty_images, self.coordinates)
        data = read_annotations(
            tree, source, kinds, self.splits, scribbles=self.scribbles, read_as=read_as
        )
        if data is None:
            return None
        _require_outlines(data)
        if source.is_dir():
            name_unread(tree, data.files)
        return {k: [Pair(x.image, x.source, x) for x in own] for k, own in data.splits.items()}

    def _not_found(self) -> str:
        root = Path(self.root)
        cause = "is a file, not a folder" if root.exists() else "does not exist"
        expected = (
            "images/ beside masks/, labels/ or annotations/, with or without train/, val/ and "
            "test/; VOC's, Cityscapes' or CamVid's folders; or shapes from COCO, LabelMe, YOLO, "
            "CVAT, VIA or Label Studio"
        )
        if given := [x for x in (self.patterns.images, self.patterns.masks) if x]:
            expected = " beside ".join(given)
            if "{split}" in expected:
                first, *others = (self.split_names.get(x, x) for x in self.splits)
                expected = expected.replace("{split}", first)
                if others:
                    expected += f"; and likewise for {', '.join(others)}"
        return (
            f"{root.absolute()} {'lacks the expected files' if root.is_dir() else cause}. "
            f"It should hold {expected}. Pass the folder above them as --data, or name them by "
            "their paths inside it, as in --images 'scans/*.jpg' --masks 'drawn/*.png'."
        )


def _may_label(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".json" or identify(path) is not None)


def _are_segment_ids(tree: Tree, pairing: Pairing) -> bool:
    """Panoptic COCO's PNG files lie in a folder with the name of their JSON file."""
    folders = {file.path.with_suffix("") for file in tree.in_format("panoptic")}
    return next(iter(pairing.labels.values())).path.parent in folders


def _require_outlines(data: BoxData) -> None:
    """A few polygons among boxes do not make masks. LabelMe's rectangles have always served."""
    boxes = [box for item in data.items for box in item.boxes]
    areas = [x for x in boxes if data.layout == "labelme" or x.drawn not in RECTANGLES]
    if data.items and (not areas or 2 * sum(bool(box.outline) for box in boxes) < len(boxes)):
        tagged = not boxes and any(item.tags for item in data.items)
        advice = "For its tags, use linear-eval." if tagged else "For boxes, use train-det."
        raise NoLabelsError(
            f"{data.items[0].source} has {'few' if any(x.outline for x in areas) else 'no'} "
            f"polygons, and there are no masks. {advice_on_points(data.items) or advice}"
        )


def _with_suffix(folder: str | None, suffix: str) -> str | None:
    if not suffix:
        return folder
    pattern = f"**/*{glob.escape(suffix)}.*"
    return f"{folder}/{pattern}" if folder else pattern


def _without_unlabelled_masks(
    splits: Mapping[str, Sequence[Paired]], tree: Tree, setting: str
) -> dict[str, list[Paired]]:
    """By the rule for shapes. `setting` is ``dataset.empty_images``.

    Only CVAT's exports are doubted. In other sets of masks, most images may well be negatives.
    """
    if setting == "background" or (setting == "auto" and not tree.named(_CVATS_LIST)):
        return {name: list(pairs) for name, pairs in splits.items()}
    items = {name: list(map(_as_item, pairs)) for name, pairs in splits.items()}
    kept = without_unlabelled(items, setting)
    return {name: [Paired(x.image, x.source) for x in own] for name, own in kept.items()}


def _as_item(pair: Paired) -> Labelled:
    assert pair.labels is not None
    with suppress(InputError, OSError):  # which is reported when the masks are checked
        if _is_blank(pair.labels, pair.image, pair.labels.stat().st_mtime_ns):
            return Labelled(pair.image, pair.labels, None, [])
    return Labelled(pair.image, pair.labels, None, [], unused=["mask"])


@lru_cache(maxsize=100_000)
def _is_blank(mask: Path, image: Path, modified: int) -> bool:
    """A run lists its data several times, and decodes each mask for this once."""
    return not read_mask(mask, image, "auto").codes.any()
