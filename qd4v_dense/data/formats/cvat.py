"""Reads CVAT's XML, which it exports as "CVAT for images 1.1"."""

from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from qd4v_core.data import limits
from qd4v_core.data.decoding.texts import read_xml
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.words import split_named
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.records import (
    Box,
    Pose,
    class_name,
    corners_around,
    parsing,
    stated_size,
)
from qd4v_dense.data.boxes.run_lengths import Bitmap
from qd4v_dense.data.boxes.scribbles import CVAT_STROKES, stroke_width
from qd4v_dense.data.formats.documents import Entry

_SHAPES = ("box", "polygon", "ellipse", "mask")
POSES = ("skeleton", "points")


def parse(path: Path, finder: Finder) -> list[Entry]:
    root = read_xml(path, limits.DATA_SET_MB)
    with parsing(path, "Export it again as CVAT for images"):
        if root.find("track") is not None or root.find("image") is None:
            raise ValueError("it has tracks or no <image>, as CVAT's XML for video")
        return [_entry(image, finder) for image in root.findall("image")]


def _entry(image: Element, finder: Finder) -> Entry:
    name, subset = image.attrib["name"], image.get("subset", "")
    nodes = [node for node in image if node.get("outside") != "1"]
    nodes.sort(key=lambda node: float(node.get("z_order") or 0))
    # A project's export keeps each subset's images in a folder of that name.
    inside = f"{subset}/{name}" if subset and finder.has_folder(subset) else name
    size = stated_size(image.get("width"), image.get("height"))
    return Entry(
        inside,
        size,
        [_grouped(_shape(node), node) for node in nodes if node.tag in _SHAPES],
        split_named(subset),
        tags=[class_name(node.get("label")) for node in nodes if node.tag == "tag"],
        unused=[node.tag for node in nodes if node.tag not in (*_SHAPES, "tag")],
        poses=[_grouped(_pose(node), node) for node in nodes if node.tag in POSES],
        strokes=[_stroke(node, stroke_width(size)) for node in nodes if node.tag in CVAT_STROKES],
        task=image.get("task_id", ""),
    )


def _stroke(node: Element, width: float) -> Box:
    """One that is broken has no outline, which is reported only if it is painted."""
    name = str(node.get("label"))
    with suppress(ValueError):
        points = shapes.as_points([x.split(",") for x in node.get("points", "").split(";")])
        paths = [points] if node.tag == "polyline" else list(points[:, None])
        rings = [x for path in paths for x in shapes.stroke(name, path, width).outline]
        return Box(class_name(name), corners_around(points), outline=rings, drawn="stroke")
    return Box(name, (0, 0, 0, 0), drawn="stroke")


def _shape(node: Element) -> Box:
    name = class_name(node.get("label"))
    degrees = float(node.get("rotation") or 0)

    def numbers(*keys: str) -> list[float]:
        return [float(node.attrib[key]) for key in keys]

    if node.tag == "box":
        return shapes.rectangle(name, numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if node.tag == "ellipse":
        return shapes.ellipse(name, numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if node.tag == "polygon":
        return shapes.polygon(name, [x.split(",") for x in node.attrib["points"].split(";")])
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    counts = [int(count) for count in node.attrib["rle"].split(",")]
    # CVAT once wrote both sides a pixel short.
    if sum(counts) == (width + 1) * (height + 1):
        width, height = width + 1, height + 1
    patch = Bitmap(left, top, width, height, counts).patch()
    return shapes.brushed(name, patch, left, top)


def _pose(node: Element) -> Box:
    """A skeleton's points have names. Several points of one shape are numbered after its label."""
    names, values, drawn = [], [], []
    for own in node.findall("points") if node.tag == "skeleton" else [node]:
        points = own.get("points", "").split(";")
        name = str(own.get("label"))
        visibility = 1 if own.get("occluded") == "1" else 2
        if own.get("outside") == "1":
            visibility = 0
        for number, point in enumerate(points, 1):
            names.append(f"{name} {number}" if len(points) > 1 else name)
            values += [*point.split(","), visibility]
            if visibility:
                with suppress(ValueError):  # which is reported if keypoints are used
                    drawn.append(shapes.as_points([point.split(",")]))
    whole = node.tag == "skeleton" or len(names) > 1
    corners = corners_around(drawn or [np.zeros(2)])
    label = class_name(str(node.get("label"))) if whole else ""
    return Box(label, corners, keypoints=Pose(names, values))


def _grouped(box: Box, node: Element) -> Box:
    group = node.get("group_id", "0")
    return box if group == "0" else box._replace(group=group)
