"""Pairs a segmentation data set's pictures with their masks, and divides them into parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qd4v_dense.splits import SPLITS, Parts, divide, require_share, require_splits
from qd4v_pretrain.errors import InputError, raise_problems, require
from qd4v_pretrain.images import by_name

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
    `split_names` gives a split's folder name where that is not train, val or test.
    """

    root: str
    images: str | None = None
    masks: str | None = None
    picture_suffix: str = ""
    mask_suffix: str = ""
    splits: Sequence[str] = SPLITS
    split_names: Mapping[str, str] = field(default_factory=dict)
    held_out: float = 0.15
    seed: int = 0

    def __post_init__(self) -> None:
        require_splits("dataset.splits", self.splits)
        require_share("dataset.held_out", self.held_out)
        names = self.split_names
        named = isinstance(names, Mapping) and all(
            split in SPLITS and isinstance(name, str) for split, name in names.items()
        )
        require(named, "dataset.split_names", names, "like dict(train='training')")
        together = (self.images is None) == (self.masks is None)
        require(together, "dataset.masks", self.masks, "given together with dataset.images")

    def folders(self) -> dict[str, tuple[Path, Path]]:
        """The folders of pictures and of masks, for each split that has pictures."""
        root = Path(self.root)
        candidates = [(self.images, self.masks)] if self.images and self.masks else list(_USUAL)
        for images, masks in candidates:
            found = {
                name: (root / self._fill(images, name), root / self._fill(masks, name))
                for name in (self.splits if "{split}" in images else ["train"])
            }
            if any(a.is_dir() and b.is_dir() for a, b in found.values()):
                return {name: pair for name, pair in found.items() if pair[0].is_dir()}
        cause = "is a file, not a folder" if root.exists() else "does not exist"
        expected = "; or ".join(
            self._fill(f"{a}{_named(self.picture_suffix)} beside {b}{_named(self.mask_suffix)}")
            for a, b in candidates
        )
        others = ", ".join(self._fill("{split}", name) for name in self.splits if name != "train")
        raise InputError(
            f"{root.absolute()} {'lacks the expected folders' if root.is_dir() else cause}. "
            f"It should hold {expected}{f'; and likewise for {others}' * bool(others)}. "
            "Pass the folder above them as --data, or set dataset.images and dataset.masks."
        )

    def _fill(self, pattern: str, split: str = "train") -> str:
        return pattern.replace("{split}", self.split_names.get(split, split))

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


def _named(suffix: str) -> str:
    return f"/**/*{suffix}.*" if suffix else ""
