"""Pairs a segmentation data set's pictures with their masks, and divides them into parts."""

from __future__ import annotations

import random
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.errors import InputError, raise_problems, require
from qd4v_pretrain.images import find_pictures, require_folder

SPLITS = ("train", "val", "test")
_USUAL = (
    ("images/{split}", "masks/{split}"),
    ("{split}/images", "{split}/masks"),
    ("{split}", "{split}annot"),
    ("images", "masks"),
)


class Pair(NamedTuple):
    picture: Path
    mask: Path


class Parts(NamedTuple):
    """Heads learn on `fit`, choices are made on `held_out`, and `report` is only ever scored."""

    fit: list[Pair]
    held_out: list[Pair]
    report: list[Pair]
    report_split: str


@dataclass(frozen=True)
class Layout:
    """`images` and `masks` are folders under `root`; left out, the usual layouts are tried.

    A picture and a mask pair up when their paths match, less suffixes and extensions.
    """

    root: str
    images: str | None = None
    masks: str | None = None
    picture_suffix: str = ""
    mask_suffix: str = ""
    splits: Sequence[str] = SPLITS
    held_out: float = 0.15
    seed: int = 0

    def __post_init__(self) -> None:
        listed = self.splits if isinstance(self.splits, list | tuple) else []
        known = "train" in listed and all(name in SPLITS for name in listed)
        require(known, "dataset.splits", self.splits, "train, with val or test or both")
        fraction = isinstance(self.held_out, float) and 0 < self.held_out <= 0.4
        require(fraction, "dataset.held_out", self.held_out, "above 0 and at most 0.4")
        together = (self.images is None) == (self.masks is None)
        require(together, "dataset.masks", self.masks, "given together with dataset.images")

    def folders(self) -> dict[str, tuple[Path, Path]]:
        """The folders of pictures and of masks, for each split that has pictures."""
        root = Path(self.root)
        require_folder(root)
        candidates = [(self.images, self.masks)] if self.images and self.masks else list(_USUAL)
        for images, masks in candidates:
            found = {
                name: (root / images.format(split=name), root / masks.format(split=name))
                for name in (self.splits if "{split}" in images else ["train"])
            }
            if any(a.is_dir() and b.is_dir() for a, b in found.values()):
                return {name: pair for name, pair in found.items() if pair[0].is_dir()}
        expected = "; or ".join(f"{a} beside {b}" for a, b in candidates).format(split="train")
        raise InputError(
            f"{root} does not have the expected folders: {expected}. "
            "Pass the folder above them as --data, or set dataset.images and dataset.masks."
        )

    def pairs(self, split: str) -> list[Pair]:
        picture_folder, mask_folder = self.folders()[split]
        if not mask_folder.is_dir():
            others = ",".join(name for name in self.splits if name != split)
            remedy = f", or pass --cfg-options dataset.splits=[{others}]" * (split != "train")
            raise InputError(f"{picture_folder} has no masks. Put them in {mask_folder}{remedy}.")
        problems: list[str] = []
        pictures = _by_name(picture_folder, self.picture_suffix, problems)
        masks = _by_name(mask_folder, self.mask_suffix, problems)
        problems += [
            f"{p}: no mask in {mask_folder}" for k, p in pictures.items() if k not in masks
        ]
        problems += [
            f"{p}: no picture in {picture_folder}" for k, p in masks.items() if k not in pictures
        ]
        raise_problems("Each picture needs one mask of its name. Add, rename or remove:", problems)
        if not pictures:
            raise InputError(f"{picture_folder} holds no pictures. Add some, or remove the folder.")
        return [Pair(path, masks[name]) for name, path in pictures.items()]

    def parts(self) -> Parts:
        """The reported split is test, else val, else a seeded part of train.

        Val is held out if there is also a test split. Otherwise a seeded part of train is.
        """
        found = {split: self.pairs(split) for split in self.folders()}
        if "train" not in found:
            raise InputError(f"{self.root} has no train split. Add one, or pass another --data.")
        train = found.pop("train")
        wanted = 2 - len(found)
        if len(train) <= wanted:
            raise InputError(
                f"{self.root} has {len(train)} training pictures, too few to hold some out. "
                f"Label at least {wanted + 1}."
            )
        order = list(train)
        random.Random(self.seed).shuffle(order)
        size = max(1, int(self.held_out * len(train)))
        carved = [sorted(order[i * size : (i + 1) * size]) for i in range(wanted)]
        held_out, report = carved + [found[name] for name in SPLITS if name in found]
        name = next((name for name in ("test", "val") if name in found), "part of train")
        return Parts(sorted(order[wanted * size :]), held_out, report, name)


def _by_name(folder: Path, suffix: str, problems: list[str]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in find_pictures(folder):
        if path.stem.endswith(suffix):
            stem = path.relative_to(folder).with_suffix("").as_posix().removesuffix(suffix)
            name = unicodedata.normalize("NFC", stem)  # macOS spells accents another way
            if named.setdefault(name, path) != path:
                problems.append(f"{path}: has the same name as {named[name]}")
    return named
