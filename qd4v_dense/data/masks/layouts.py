"""Pairs a segmentation data set's images with their masks or polygons, split by split."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qd4v_dense.data.boxes.layouts import OUTLINED, BoxData, read_annotations
from qd4v_dense.data.boxes.poses import advice_on_points
from qd4v_dense.data.boxes.read_as import COORDINATES, EMPTY_IMAGES, ReadAs
from qd4v_dense.data.boxes.records import RECTANGLES, Labelled
from qd4v_dense.data.masks.known_sets import Known, recognise
from qd4v_dense.data.masks.legends import Legend, find_legends
from qd4v_dense.data.masks.polygons import Painting, paint
from qd4v_pretrain.core.errors import InputError, NoLabelsError, require
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.core.settings import checked, setting
from qd4v_pretrain.data.decoding.bands import require_bands
from qd4v_pretrain.data.decoding.frames import DRAWN_ON
from qd4v_pretrain.data.finding.files import find_images, same_spelling
from qd4v_pretrain.data.finding.places import File, Place
from qd4v_pretrain.data.finding.tree import Tree
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.labels.label_files import identify
from qd4v_pretrain.data.labels.unread import name_unread, no_labels
from qd4v_pretrain.data.lists import find_lists
from qd4v_pretrain.data.pairing import Pairing, pair_files, split_pairs
from qd4v_pretrain.data.roles import (
    BY_CONTENT,
    HELD_OUT,
    HELD_OUT_LIMITS,
    SHUFFLED,
    SPLIT_BY,
    Parts,
    Splitter,
    require_splits,
)

LAYOUTS = ("auto", "masks", *OUTLINED)
# Earlier runs' configs lack these keys.
AS_FIRST_RELEASED = {"split_by": SHUFFLED, "empty_images": "background"}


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
        return self._parts

    @property
    def splitter(self) -> Splitter[Pair]:
        own = self.layout
        settings = (own.held_out, own.seed, own.split_by, own.groups, own.folds)
        return Splitter(self.tree.root, *settings, earlier=own.earlier_runs)

    @cached_property
    def _parts(self) -> Parts[Pair]:
        return self.splitter.divide(self.splits)


@dataclass(frozen=True)
class Layout:
    """`images` and `masks` are folders under `root`. Left out, they are found.

    `split_names` gives a split's folder name where that is not train, val or test. `registered` has
    each split's configs of mmsegmentation's data sets, which that plugin lists in place of `read`.
    """

    root: str
    layout: str = setting("auto", choices=LAYOUTS)
    images: str | None = None
    masks: str | None = None
    image_suffix: str = setting("", was="picture_suffix")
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

    def __post_init__(self) -> None:
        require_splits("dataset.splits", self.splits)
        require_bands("dataset.bands", self.bands)
        for split in self.split_names:
            checked("dataset.split_names", split, str, " in its keys", choices=SPLITS)
        together = (self.images is None) == (self.masks is None)
        require(together, "dataset.masks", self.masks, "given together with dataset.images")

    def read(self, tree: Tree | None = None) -> Found:
        """`tree` is that around `root`, if it has been listed already."""
        root, given = Path(self.root), self.images is not None
        if (given and not self.folders()) or not (root.is_dir() or _may_label(root)):
            raise NoLabelsError(self._not_found())
        tree, layout, pairing = tree or Tree.around(root), self, None
        if root.is_dir() and self.layout in ("auto", "masks"):
            if (known := recognise(tree)) is not None and not given:
                splits = [name for name in self.splits if name in known.splits]
                layout = replace(self, splits=splits, **known.layout)
            pairing = layout._pair(tree)
            if pairing.labels and (given or not _are_segment_ids(tree, pairing)):
                return Found(self, tree, layout._read_masks(tree, pairing), known)
        if not given and (shapes := self._read_shapes(tree, root)) is not None:
            return Found(self, tree, shapes, None)
        if pairing and pairing.strays and not pairing.labels:
            raise _unpaired(pairing)
        raise no_labels(tree, self._not_found())

    def folders(self) -> dict[str | None, tuple[Path, Path]]:
        """Those that `images` and `masks` name, by split, or nothing if they are not there."""
        images, masks = str(self.images), str(self.masks)
        found: dict[str | None, tuple[Path, Path]] = {
            name: (
                Path(self.root, self._fill(images, name)),
                Path(self.root, self._fill(masks, name)),
            )
            for name in (self.splits if "{split}" in images + masks else [None])
        }
        return found if any(a.is_dir() and b.is_dir() for a, b in found.values()) else {}

    def _fill(self, pattern: str, split: str | None = "train") -> str:
        return pattern.replace("{split}", self.split_names.get(str(split), str(split)))

    def _pair(self, tree: Tree) -> Pairing:
        suffixes = (self.image_suffix, self.mask_suffix)
        if self.images is None and not self.mask_suffix:
            images, masks = tree.images_and_masks()
        else:
            images, masks = (self._files(tree, side, suffixes[side]) for side in (0, 1))
            taken = {file.path for file in masks}
            images = [file for file in images if file.path not in taken]
        return pair_files(images, masks, suffixes)

    def _files(self, tree: Tree, side: int, suffix: str) -> list[File]:
        if self.images is None:
            sides = tree.sides if suffix else tree.images_and_masks()
            files = [file for own in sides for file in own]
            return sorted(file for file in files if file.path.stem.endswith(suffix))
        by_split = "{split}" in str((self.images, self.masks)[side])
        folders = {
            pair[side]: split if by_split else None for split, pair in self.folders().items()
        }
        role = ("images", "labels")[side]
        return [
            File(path, Place(home, same_spelling(str(path.parent.relative_to(home))), split, role))
            for home, split in folders.items()
            for path in find_images(home)
            if path.stem.endswith(suffix)
        ]

    def _read_masks(self, tree: Tree, pairing: Pairing) -> dict[str, list[Pair]]:
        image, mask = next(iter(pairing.labels.items()))
        shown = [os.path.relpath(path, tree.root) for path in (image, mask.path)]
        log.info(f"Reading {tree.root} as images and masks, such as {shown[0]} and {shown[1]}.")
        found = split_pairs(tree.root, pairing, find_lists(tree, True), self.splits, "mask")
        if self.images is None:
            name_unread(tree, pairing.accounted_for())
        legends = find_legends(tree, {file.path.parent for file in pairing.labels.values()})
        if legends:
            log.info("The lists of classes disagree, so each names the masks in its own folder.")
        return {
            split: [
                Pair(x, mask, legends.get(mask.parent)) for x, mask in pairs if mask is not None
            ]
            for split, pairs in found.items()
        }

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
        if self.images is not None:
            others = ", ".join(self._fill("{split}", x) for x in self.splits if x != "train")
            expected = self._fill(
                f"{self.images}{_named(self.image_suffix)} beside "
                f"{self.masks}{_named(self.mask_suffix)}"
            ) + f"; and likewise for {others}" * (bool(others) and "{split}" in self.images)
        return (
            f"{root.absolute()} {'lacks the expected folders' if root.is_dir() else cause}. "
            f"It should hold {expected}. "
            "Pass the folder above them as --data, or set dataset.images and dataset.masks."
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


def _unpaired(pairing: Pairing) -> InputError:
    example = f", such as {pairing.images[0].path}" if pairing.images else ""
    # Beside no folder of images, ``mask/`` is more likely a class.
    sure = any(file.place.role == "images" for file in pairing.images)
    return (InputError if sure else NoLabelsError)(
        f"No mask, such as {pairing.strays[0].path}, has the name of an image{example}. Rename "
        "them, or set dataset.image_suffix and dataset.mask_suffix to the parts that differ."
    )


def _named(suffix: str) -> str:
    return f"/**/*{suffix}.*" if suffix else ""
