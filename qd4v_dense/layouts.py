"""Pairs a segmentation data set's pictures with their masks, and divides them into parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qd4v_dense.splits import SPLITS, Parts, divide, require_share, require_splits
from qd4v_pretrain.errors import InputError, raise_problems, require
from qd4v_pretrain.images import by_name, require_folder

_USUAL = (
    ("images/{split}", "masks/{split}"),
    ("{split}/images", "{split}/masks"),
    ("{split}", "{split}annot"),
    ("images", "masks"),
)


class Pair(NamedTuple):
    picture: Path
    mask: Path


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
        require_splits("dataset.splits", self.splits)
        require_share("dataset.held_out", self.held_out)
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
        pictures = by_name(picture_folder, problems, self.picture_suffix)
        masks = by_name(mask_folder, problems, self.mask_suffix)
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

    def parts(self) -> Parts[Pair]:
        found = {split: self.pairs(split) for split in self.folders()}
        return divide(found, self.held_out, self.seed, self.root)
