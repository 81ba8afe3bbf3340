"""Finds the pictures to pre-train on, and their labels if they have any."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.images import EXTENSIONS, find_pictures, require_folder
from qd4v_pretrain.text_files import read_lines

_MASK_FOLDERS = ("masks", "labels", "annotations")


@dataclass(frozen=True)
class Pictures:
    paths: list[Path]
    labels: list[int] | None = None


@dataclass(frozen=True)
class PictureFolder:
    """`report` is the split named `report_split`: test, else val, else train itself."""

    train: Pictures
    report: Pictures
    report_split: str
    classes: list[str]
    why_unlabelled: str | None


def read_folder(root: Path, num_classes: int) -> PictureFolder:
    """Labels are kept only if they are those of a classifier with `num_classes` classes."""
    require_folder(root)
    if not any((root / name).is_dir() for name in ("train", "val", "test")):
        root = _without_masks(root)
    splits = {name: _without_masks(root / name) for name in ("train", "val", "test")}
    if not splits["train"].is_dir():
        splits = {"train": root}
    paths = {name: find_pictures(folder) for name, folder in splits.items()}
    if len(paths["train"]) < 2:
        raise InputError(
            f"{splits['train']} holds {len(paths['train'])} pictures ({', '.join(EXTENSIONS)}). "
            "Pass a folder with at least two as --data."
        )
    reported = next(name for name in ("test", "val", "train") if paths.get(name))
    used = ("train", reported)
    owners = {name: [p.relative_to(splits[name]).parts[0] for p in paths[name]] for name in used}

    if (root / "classes.txt").is_file():
        lines = read_lines(root / "classes.txt")
        folders = set(owners["train"])
        # A line is a folder's name, which may be followed by a description.
        classes = [line if line in folders else line.split()[0] for line in lines]
    else:
        classes = sorted(set(owners["train"]))
    index = {name: position for position, name in enumerate(classes)}

    loose = [p for name in used for p in paths[name] if p.parent == splits[name]]
    unknown = [splits[name] / o for name in used for o in owners[name] if o not in index]
    why = None
    if loose:
        why = f"{loose[0]} is not in a class folder"
    elif unknown:
        why = f"{unknown[0]} is not one of the classes"
    elif len(classes) != num_classes:
        why = f"{root} has {len(classes)} classes and the backbone has {num_classes}"
    train, report = (
        Pictures(paths[name], None if why else [index[owner] for owner in owners[name]])
        for name in used
    )
    return PictureFolder(train, report, reported, [] if why else classes, why)


def _without_masks(folder: Path) -> Path:
    """A segmentation data set's masks are image files too, but not pictures."""
    has_masks = any((folder / name).is_dir() for name in _MASK_FOLDERS)
    return folder / "images" if has_masks and (folder / "images").is_dir() else folder
