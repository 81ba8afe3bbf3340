"""Reads Pascal VOC's XML: in a ``VOCdevkit``, in any folder made like one, or beside pictures."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from qd4v_dense.boxes.records import Box, Labelled, class_name
from qd4v_dense.boxes.sidecars import read_each
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading import texts
from qd4v_pretrain.reading.lists import Lists, find_lists
from qd4v_pretrain.reading.pairing import pair_files, split_pairs
from qd4v_pretrain.reading.tree import Tree


def read_voc(tree: Tree, wanted: Sequence[str]) -> dict[str, list[Labelled]] | None:
    pairing = pair_files(tree.pictures(), tree.files(".xml"))
    if not pairing.labels:
        return None
    # A picture with no file may be empty, or may not have been labelled yet.
    splits = split_pairs(tree.root, pairing, lambda: _lists(tree), wanted, "XML file")
    return read_each(splits, read_xml)


def is_2007(tree: Tree) -> bool:
    return any(top.resolve().name == "VOC2007" for top in find_lists(tree))


def _lists(tree: Tree) -> dict[Path, Lists]:
    """With VOC 2007, as published: train on each year's trainval, and test on 2007's test."""
    lists = find_lists(tree)
    for top, own in lists.items() if is_2007(tree) else ():
        if (both := top / "ImageSets" / "Main" / "trainval.txt").is_file():
            tests = top.resolve().name == "VOC2007" and "test" in own
            lists[top] = {"train": both, **({"test": own["test"]} if tests else {})}
    return lists


def read_xml(path: Path, picture: Path) -> Labelled:
    root = texts.read_xml(path)
    try:
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        width, height = (round(_number(root, f"size/{side}", 0)) for side in ("width", "height"))
        boxes = [_box(node) for node in root.findall("object")]
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Correct it.") from None
    return Labelled(picture, path, (width, height) if width and height else None, boxes)


def _box(node: ElementTree.Element) -> Box:
    name = class_name(node.findtext("name"))
    x0, y0, x1, y1 = (_number(node, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
    # Pixels count from 1 and both ends are inside. Equal ends are a stray click, and stay empty.
    corners = (x0 - (x1 > x0), y0 - (y1 > y0), x1, y1)
    difficult = (node.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
    return Box(name, corners, difficult)


def _number(node: ElementTree.Element, path: str, default: float | None = None) -> float:
    text = (node.findtext(path) or "").strip()
    if text:
        return float(text.replace(",", "."))
    if default is None:
        raise ValueError(f"an object has no {path}")
    return default
