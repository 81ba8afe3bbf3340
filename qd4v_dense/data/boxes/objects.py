"""From the shapes that were drawn to the objects that a detector should find."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qd4v_core.errors import some
from qd4v_core.progress import log
from qd4v_dense.data.boxes.layouts import BoxData
from qd4v_dense.data.boxes.outlines import is_outlined
from qd4v_dense.data.boxes.poses import attach, skeletons_of_boxes
from qd4v_dense.data.boxes.read_as import for_detector
from qd4v_dense.data.boxes.records import (
    NO_LABEL,
    NO_OBJECT,
    Box,
    Joined,
    Labelled,
    corners_around,
    log_remarks,
)

_STROKES = "Lines and points, which have no box, are left out"
_STRAYS = "Points that no object can be found for are left out"
_RESERVED = f"Shapes called {NO_LABEL} or {NO_OBJECT} are left out"
_JOINED = "Shapes that share a class and a group are joined into one box"
_SINGLES = "Annotations with iscrowd 1 are read as single objects (see QD4V.DATA.CROWDS)"
_ROTATED = "Boxes that are rotated are replaced by the upright box around each"


def as_objects(data: BoxData, keypoints: bool = False, crowds: str = "auto") -> BoxData:
    """Says what it changes, and warns of a class that would never be trained on."""
    remarks: dict[str, list[Path]] = defaultdict(list)
    is_single = _single_objects(data.items, crowds)
    of_boxes = skeletons_of_boxes(data.items) if keypoints else {}
    for skeleton, name in of_boxes.items():
        log.info(
            f"The skeletons '{skeleton}' lie in boxes, such as '{name}', and are their keypoints."
        )

    def convert(item: Labelled) -> Labelled:
        shapes = [x for x in item.boxes if not (keypoints and _is_point(x))]
        boxes, own = _objects([x._replace(crowd=False) if is_single(x) else x for x in shapes])
        own[_SINGLES] = sum(map(is_single, shapes))
        if keypoints and item.poses:
            boxes, own[_STRAYS] = attach(boxes, item.poses, of_boxes)
        for remark in own.elements():
            remarks[remark].append(item.image)
        return replace(item, boxes=boxes)

    data = replace(data, splits={k: list(map(convert, own)) for k, own in data.splits.items()})
    log_remarks(remarks, (_STROKES, _STRAYS))
    single = {box.name for item in data.items for box in item.boxes if not box.crowd}
    if only_crowds := [name for name in data.class_names() if name not in single]:
        log.warning(
            f"Every box of {some(only_crowds)} has iscrowd 1, so none is trained on or scored. If "
            f"they are single objects, pass {for_detector('crowds', 'objects')}."
        )
    return data


def _single_objects(items: Sequence[Labelled], setting: str) -> Callable[[Box], bool]:
    """The test for a box that is marked as a crowd and is one object.

    CVAT, and converters that follow COCO's text, mark every run-length mask so. A real crowd is
    the exception in its class.
    """
    if setting != "auto":
        return lambda box: box.crowd and setting == "objects"
    boxes = [box for item in items for box in item.boxes]
    masks = [box for box in boxes if isinstance(box.outline, dict)]
    totals = Counter(box.name for box in boxes)
    counts = Counter(box.name for box in masks)
    usual = any(2 * count > max(4, totals[name]) for name, count in counts.items())
    marks_every_mask = usual and all(box.crowd for box in masks)

    def is_single(box: Box) -> bool:
        is_mask = isinstance(box.outline, dict)
        return box.crowd and is_mask and (box.drawn == "brushed" or marks_every_mask)

    return is_single


def _objects(shapes: list[Box]) -> tuple[list[Box], Counter[str]]:
    counts: Counter[str] = Counter()
    found: dict[object, Box] = {}
    for index, box in enumerate(shapes):
        if box.drawn == "stroke" or box.name in (NO_LABEL, NO_OBJECT):
            counts[_STROKES if box.drawn == "stroke" else _RESERVED] += 1
            continue
        counts[_ROTATED] += int(box.drawn == "rotated")
        if (key := index if box.group is None else (box.name, box.group)) in found:
            counts[_JOINED] += 1
            box = _join(found[key], box)
        found[key] = box
    return list(found.values()), counts


def _is_point(shape: Box) -> bool:
    return shape.drawn == "stroke" and shape.corners[:2] == shape.corners[2:]


def _join(first: Box, second: Box) -> Box:
    outline = Joined(part.outline for part in (first, second) if is_outlined(part))
    corners = corners_around([first.corners, second.corners])
    return second._replace(corners=corners, outline=outline, drawn="area")
