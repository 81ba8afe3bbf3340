"""Reads COCO's JSON, and finds which file is which split and where its pictures lie."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_dense.boxes.records import Box, Labelled, class_name, corners_around
from qd4v_pretrain.errors import InputError, report_problems
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.files import PICTURES, same_spelling
from qd4v_pretrain.reading.finder import Finder
from qd4v_pretrain.reading.lists import apply_lists, find_lists
from qd4v_pretrain.reading.texts import mentions, read_json
from qd4v_pretrain.reading.tree import Tree
from qd4v_pretrain.reading.words import SPLITS, Meaning, meaning, split_in

_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")


def read_coco(tree: Tree, wanted: Sequence[str]) -> dict[str, list[Labelled]] | None:
    if not (files := find_json(tree)):
        return None
    finder = Finder(tree.root, tree.files(*PICTURES))
    if None in files:
        return _by_lists(tree, _read(files[None], finder, None), wanted)
    splits = {name: _read(files[name], finder, name) for name in wanted if name in files}
    return {name: splits[name] for name in SPLITS if splits.get(name)}


def read_file(path: Path) -> dict[str, list[Labelled]]:
    """One file, as train. Its pictures lie below its folder or, failing that, the one above."""
    folder = path.absolute().parent
    root = folder if meaning(folder.name).role != "labels" else folder.parent
    return {"train": _read(path, Finder(root), split_in(path.name))}


def find_json(tree: Tree) -> dict[str | None, Path]:
    """By split. A lone file whose path names none is under None."""
    pictures = {same_spelling(file.path.stem) for file in tree.files(*PICTURES)}
    found: dict[str | None, list[Path]] = {}
    for path, place in tree.files(".json"):
        of_one_picture = same_spelling(path.stem) in pictures and meaning(path.stem) == Meaning()
        if not (path.name.startswith(_OTHER_TASKS) or of_one_picture) and _looks_like_coco(path):
            found.setdefault(split_in(path.stem) or place.split, []).append(path)
    if len(found) > 1 and None in found:
        log.info(f"{found.pop(None)[0]} names no split, and is left out.")
    for split, files in found.items():
        if len(files) > 1:
            raise InputError(
                f"{files[0]} and {files[1]} could both be the {split or 'train'} split. Move one "
                "away, or put train, val and test in the files' names."
            )
    return {split: files[0] for split, files in found.items()}


def _looks_like_coco(path: Path) -> bool:
    """Without parsing it, so that a cut-off file is reported, not passed over."""
    return mentions(path, r'"(images|annotations)"') or not path.stat().st_size


def has_keypoints(path: Path) -> bool:
    return mentions(path, r'"keypoints"\s*:\s*\[\s*[-\d]')


def _by_lists(
    tree: Tree, items: list[Labelled], wanted: Sequence[str]
) -> dict[str, list[Labelled]]:
    labelled = {item.picture for item in items}
    files = tree.files(*PICTURES)
    splits = {x.path: x.place.split for x in files if x.place.split and x.path in labelled}
    if listed := splits or apply_lists(tree.root, files, find_lists(tree)):
        other = "train" if splits else None
        found = {k: [x for x in items if listed.get(x.picture, other) == k] for k in wanted}
        return {name: found[name] for name in SPLITS if found.get(name)}
    return {"train": items} if items else {}


def _read(path: Path, finder: Finder, split: str | None) -> list[Labelled]:
    document = read_json(path)
    if split == "test" and isinstance(document, dict) and "annotations" not in document:
        log.warning(f"Left out {path}, which has no annotations.")
        return []
    try:
        entries = _parse(document)
    except KeyError as error:
        raise InputError(f"{path}: an entry has no {error}. Export it again as COCO.") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} cannot be read ({error}). Export it again as COCO.") from None
    if not entries:
        raise InputError(f"{path} lists no pictures. Add some, or remove the file.")
    items = [
        Labelled(picture, path, size, boxes)
        for name, size, boxes in entries
        if (picture := finder(name, split))
    ]
    report_problems(f"{path} lists pictures that cannot be found. Add or unlist:", finder.problems)
    finder.problems = []
    return sorted(items, key=lambda item: item.picture)


def _parse(data: Any) -> list[tuple[str, Any, list[Box]]]:
    if not isinstance(data, dict):
        raise ValueError("it is a list, as results and Label Studio's own export are")
    images, categories = data["images"], data["categories"]
    classes = {str(entry["id"]): class_name(entry["name"]) for entry in categories}
    boxes: dict[str, list[Box]] = {str(image["id"]): [] for image in images}
    if len(boxes) < len(images) or len(classes) < len(categories):
        raise ValueError("two images or two categories share an id")
    for entry in data["annotations"]:
        image, category = str(entry["image_id"]), str(entry["category_id"])
        if image not in boxes or category not in classes:
            unknown = f"image {image}" if image not in boxes else f"category {category}"
            raise ValueError(f"an annotation names {unknown}, which is not listed")
        outline, crowd = entry.get("segmentation"), entry.get("iscrowd") in (1, "1")
        boxes[image].append(Box(classes[category], _corners(entry), False, crowd, outline))
    sizes = [tuple(round(float(i.get(side) or 0)) for side in ("width", "height")) for i in images]
    names = [image["file_name"].strip() for image in images]
    return list(zip(names, (x if all(x) else None for x in sizes), boxes.values(), strict=True))


def _corners(entry: Any) -> tuple[float, ...]:
    outline = entry.get("segmentation")
    if not entry.get("bbox") and outline:
        polygons = outline if isinstance(outline, list) else [[0, 0]]
        return corners_around([value for polygon in polygons for value in polygon])
    x, y, width, height = map(float, entry["bbox"])
    return x, y, x + width, y + height
