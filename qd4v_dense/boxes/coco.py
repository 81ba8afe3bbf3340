"""Reads COCO's JSON, and finds which file is which split and where its pictures lie."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import Any

from qd4v_dense.boxes.records import Box, Labelled
from qd4v_pretrain.errors import InputError, raise_problems

_WORDS = {
    "train": {"train", "training", "trainval"},
    "val": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")


def find_json(root: Path) -> dict[str, Path]:
    """By split. A lone file whose path names no split is train."""
    if root.is_file():
        return {"train": root}
    paths = [
        path
        for path in sorted([*root.glob("*.json"), *root.glob("*/*.json")])
        if not path.name.startswith(_OTHER_TASKS)
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
        and _looks_like_coco(path)
    ]
    words = {p: set(re.findall("[a-z]+", p.relative_to(root).as_posix().lower())) for p in paths}
    found = {split: [p for p in paths if words[p] & names] for split, names in _WORDS.items()}
    found = {split: files for split, files in found.items() if files} or {"train": paths}
    for split, files in found.items():
        if len(files) > 1:
            raise InputError(
                f"{files[0]} and {files[1]} could both be the {split} split. Move one away, or "
                "put train, val and test in the files' names."
            )
    return {split: files[0] for split, files in found.items() if files}


def read_coco(path: Path, root: Path, split: str) -> list[Labelled]:
    try:
        names, sizes, boxes = _parse(json.loads(path.read_bytes()))
    except KeyError as error:
        raise InputError(f"{path}: an entry has no {error}. Export it again as COCO.") from None
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). Export it again as COCO.") from None
    if not names:
        raise InputError(f"{path} lists no pictures. Add some, or remove the file.")
    pictures = _locate(names, path, root, split)
    return list(map(Labelled, pictures, repeat(path), sizes, boxes))


def _looks_like_coco(path: Path) -> bool:
    """Without parsing it, so that a cut-off file is reported, not passed over."""
    try:
        raw = path.read_bytes().replace(b"\0", b"")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return not raw or b'"images"' in raw or b'"annotations"' in raw


def _parse(data: Any) -> tuple[list[str], list[Any], list[list[Box]]]:
    images, categories = data["images"], data["categories"]
    classes = {str(entry["id"]): str(entry["name"]).strip() for entry in categories}
    boxes: dict[str, list[Box]] = {str(image["id"]): [] for image in images}
    if len(boxes) < len(images) or len(classes) < len(categories):
        raise ValueError("two images or two categories share an id")
    for entry in data["annotations"]:
        image, category = str(entry["image_id"]), str(entry["category_id"])
        if image not in boxes or category not in classes:
            unknown = f"image {image}" if image not in boxes else f"category {category}"
            raise ValueError(f"an annotation names {unknown}, which is not listed")
        x, y, width, height = map(float, entry["bbox"])
        crowd = entry.get("iscrowd") in (1, "1")
        boxes[image].append(Box(classes[category], (x, y, x + width, y + height), crowd=crowd))
    sizes = [tuple(round(float(i.get(side) or 0)) for side in ("width", "height")) for i in images]
    names = [image["file_name"].replace("\\", "/") for image in images]
    return names, [size if all(size) else None for size in sizes], list(boxes.values())


def _locate(names: Sequence[str], path: Path, root: Path, split: str) -> list[Path]:
    """Under the usual folder that has most of them. The split's own folders come first."""
    tops = [root] if root.is_dir() else [path.parent, path.parent.parent]
    own = [path.stem.rpartition("_")[2], *sorted(_WORDS[split])]
    inside = [*own, *(f"images/{n}" for n in own), *(f"{n}/images" for n in own)]
    beside = [path.parent, path.parent / "images"] if path.parent not in tops else []
    folders = beside + [
        top / name for top in tops for name in (*inside, "images", "JPEGImages", "")
    ]
    # Labelling tools also write paths of the machine that they ran on.
    spellings = (names, [PurePosixPath(name).name for name in names])
    candidates = [(f, spelt) for spelt in spellings for f in folders if f.is_dir()]
    step = max(1, len(names) // 50)
    folder, spelt = max(candidates, key=lambda c: sum((c[0] / n).is_file() for n in c[1][::step]))
    pictures = [folder / name for name in spelt]
    missing = [name for name, picture in zip(names, pictures, strict=True) if not picture.is_file()]
    if len(missing) == len(names):
        raise InputError(
            f"The pictures of {path}, such as {names[0]}, are not found. "
            f"Put them in {tops[0] / 'images'} or {tops[0] / own[0]}."
        )
    raise_problems(f"{path} lists pictures that are not in {folder}. Add or unlist:", missing)
    return pictures
