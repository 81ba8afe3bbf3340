"""Reads Pascal VOC's XML: in a ``VOCdevkit``, in any folder made like one, or beside images."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from qd4v_core.data.decoding import texts
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.lists import Lists, find_lists
from qd4v_core.data.pairing import split_pairs
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.read_as import ReadAs
from qd4v_dense.data.boxes.records import Box, Labelled, class_name, parsing, stated_size
from qd4v_dense.data.formats.sidecars import Sidecars, pair_format


def find(tree: Tree, wanted: Sequence[str], read_as: ReadAs) -> Sidecars | None:
    pairing = pair_format(tree, "voc", ".xml")
    if not pairing.labels:
        return None
    splits = split_pairs(tree.root, pairing, _lists(tree), wanted, "XML file", optional=True)
    return Sidecars(splits, pairing, read_xml)


def is_2007(tree: Tree) -> bool:
    return any(top.resolve().name == "VOC2007" for top in find_lists(tree))


def _lists(tree: Tree) -> dict[Path, Lists]:
    """With VOC 2007, as published: train on each year's trainval, and test on 2007's test."""
    lists = find_lists(tree)
    if not is_2007(tree):
        return lists
    for top, own in lists.items():
        if (both := top / "ImageSets" / "Main" / "trainval.txt").is_file():
            tests = [x for x in own.files if x[1] == "test" and top.resolve().name == "VOC2007"]
            lists[top] = Lists([(both, "train"), *tests])
    return lists


def read_xml(path: Path, image: Path) -> Labelled:
    root = texts.read_xml(path)
    with parsing(path, "Correct it"):
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        size = stated_size(_number(root, "size/width", 0), _number(root, "size/height", 0))
        boxes = [_box(node) for node in root.findall("object")]
    return Labelled(image, path, size, boxes, finished=root.get("verified") == "yes")  # by labelImg


def _box(node: ElementTree.Element) -> Box:
    if node.find("robndbox") is not None:
        raise ValueError("it has one of roLabelImg's oriented boxes, which are not read")
    name = class_name(node.findtext("name"))
    x0, y0, x1, y1 = (_number(node, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
    # Pixels count from 1 and both ends are inside. Equal ends are a stray click, and stay empty.
    corners = (x0 - 1 if x1 > x0 else x0, y0 - 1 if y1 > y0 else y0, x1, y1)
    difficult = (node.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
    # CVAT writes the box as it was before it was turned about its centre.
    if degrees := _number(node, "attributes/attribute[name='rotation']/value", 0):
        return shapes.rectangle(name, corners, degrees)._replace(difficult=difficult, outline=None)
    return Box(name, corners, difficult)


def _number(node: ElementTree.Element, path: str, default: float | None = None) -> float:
    text = (node.findtext(path) or "").strip()
    if text:
        return float(text.replace(",", "."))
    if default is None:
        raise ValueError(f"an object has no {path}")
    return default
