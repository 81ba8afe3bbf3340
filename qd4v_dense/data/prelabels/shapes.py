"""What the formats' writers share: a result as the shapes that a person would draw, and XML."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from qd4v_core.errors import raise_problems
from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.records import corners_around
from qd4v_dense.data.masks.conventions import is_background
from qd4v_dense.data.prelabels.tracing import trace_classes, trace_object
from qd4v_dense.inference.results import DetectionResult, SegmentationResult

DESCRIPTION = "Labelled by a QD4V model"
Dense = SegmentationResult | DetectionResult
_NOT_TEXT = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Shape(NamedTuple):
    """One object, or one region of a class. `box` is x0, y0, x1, y1, and `keypoints` (K, 2)."""

    label: int
    score: float
    box: Sequence[float]
    rings: Sequence[np.ndarray] = ()
    keypoints: np.ndarray | None = None


def background_of(classes: Sequence[str]) -> int | None:
    """The position of a segmenter's class that stands for all that has no shape."""
    return next((index for index, name in enumerate(classes) if is_background(name)), None)


def shapes_of(result: Dense) -> list[Shape]:
    """The background gets no shape. An object whose mask has no pixel is outlined by its box.

    Whatever a data set holds is trained on as truth, so it gets only the likely objects.
    """
    if isinstance(result, SegmentationResult):
        skipped = background_of(result._legend.classes)
        regions = [own for own in trace_classes(result.mask) if own.label != skipped]
        boxes = [corners_around(ring) for _, ring in regions]
        return [
            Shape(label, _confidence(result, label, box), box, [ring])
            for (label, ring), box in zip(regions, boxes, strict=True)
        ]
    size = result.image.size
    found = result._likely
    masks = None if found.masks is None else paste(found, size)
    shapes = []
    for index, box in enumerate(found.boxes.double().numpy().round(2).tolist()):
        shape = Shape(int(found.classes[index]), round(float(found.scores[index]), 4), box)
        if masks is not None:
            frame = np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
            shape = shape._replace(rings=trace_object(masks[index], size) or [frame])
        if found.keypoints is not None:
            points = found.keypoints[index, :, :2].double().numpy()
            shape = shape._replace(keypoints=points.round(2))
        shapes.append(shape)
    return shapes


def _confidence(result: SegmentationResult, label: int, box: Sequence[float]) -> float:
    """The mean over the class's pixels in the region's box."""
    within = (slice(int(box[1]), int(box[3]) + 1), slice(int(box[0]), int(box[2]) + 1))
    own = result.confidence[within][result.mask[within] == label]
    return round(float(own.sum() / max(1, len(own))), 4)


def require_text(names: Iterable[str], key: str) -> None:
    """JSON can spell any name. XML and lists with a name on each line cannot."""
    raise_problems(
        f"--format {key} cannot hold these names, which have a control character or are not "
        "UTF-8. Rename them, or pass --format coco:",
        [ascii(name) for name in names if _NOT_TEXT.search(name)],
    )


def add(parent: ElementTree.Element, tag: str, **texts: object) -> ElementTree.Element:
    """A child, which has a child of its own for each of `texts`."""
    child = ElementTree.SubElement(parent, tag)
    for name, text in texts.items():
        ElementTree.SubElement(child, name).text = str(text)
    return child


def as_xml(element: ElementTree.Element) -> str:
    ElementTree.indent(element)
    return ElementTree.tostring(element, "unicode") + "\n"
