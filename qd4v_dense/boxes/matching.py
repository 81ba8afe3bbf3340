"""Which detections are true positives, at each of ten IoUs, by VOC's rule or by COCO's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from qd4v_dense.boxes import masks
from qd4v_dense.boxes.keypoints import similarities
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RULES = ("voc07", "coco")
COCO_MOST = 100  # of one class in one image, unless that image has more boxes to find
_COCO_MOST_POSES = 20


class Outcomes(NamedTuple):
    """Both are (detections, IoU thresholds). One that is neither is excused by the box it found."""

    tp: np.ndarray
    fp: np.ndarray


def match(
    found: Detections,
    truth: GroundTruth,
    rule: str,
    kind: str = "box",
    sigmas: Sequence[float] = (),
) -> Outcomes:
    """`kind` is what is compared: ``box``, ``mask``, or ``keypoint`` with each one's sigma."""
    scores, classes = found.scores.numpy(), found.classes.numpy()
    tp = np.zeros((len(scores), len(IOU_THRESHOLDS)), dtype=bool)
    fp = np.ones_like(tp)
    order, wanted = np.argsort(-scores, kind="stable"), truth.wanted_for(kind)
    overlaps = _overlaps(found, truth, kind, sigmas)
    most = _COCO_MOST_POSES if kind == "keypoint" else COCO_MOST
    for number in np.unique(classes):
        rows, mine = order[classes[order] == number], truth.classes == number
        if rule == "coco" and truth.wanted.sum() <= most:
            fp[rows[most:]], rows = False, rows[:most]
        if mine.any():
            judge = _coco if rule == "coco" else _voc
            tp[rows], fp[rows] = judge(overlaps(rows, mine), wanted[mine], truth.crowd[mine])
    return Outcomes(tp, fp)


def _overlaps(
    found: Detections, truth: GroundTruth, kind: str, sigmas: Sequence[float]
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Gives the function from some detections and some labelled objects to their matrix."""
    corners, labelled, points = found.boxes.double().numpy(), truth.masks, truth.keypoints

    def of_boxes(rows: np.ndarray, mine: np.ndarray) -> np.ndarray:
        return box_ious(corners[rows], truth.boxes[mine], truth.crowd[mine])

    def of_masks(rows: np.ndarray, mine: np.ndarray) -> np.ndarray:
        assert labelled is not None
        own = [labelled[index] for index in np.flatnonzero(mine).tolist()]
        pasted = masks.paste(found.select(torch.from_numpy(rows)), truth.size)
        ious = masks.ious(pasted, own, truth.crowd[mine], truth.size)
        return np.where([mask.width > 0 for mask in own], ious, of_boxes(rows, mine))

    def of_keypoints(rows: np.ndarray, mine: np.ndarray) -> np.ndarray:
        assert found.keypoints is not None and points is not None and truth.areas is not None
        own = (points[mine], truth.boxes[mine], truth.areas[mine])
        return similarities(found.keypoints.double().numpy()[rows], *own, sigmas)

    return {"box": of_boxes, "mask": of_masks, "keypoint": of_keypoints}[kind]


def box_ious(found: np.ndarray, labelled: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Intersection over union or, with a crowd, over the detection's own area."""
    a, b = found[:, None], labelled[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=-1)
    own, other = ((x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (a, b))
    return shared / np.where(crowd, own, own + other - shared).clip(min=1e-12)


def _voc(ious: np.ndarray, wanted: np.ndarray, _: np.ndarray) -> Outcomes:
    """Each detection may claim only the box that it overlaps most, and the first claim wins."""
    nearest = ious.argmax(axis=1)
    claims = ious.max(axis=1)[:, None] > IOU_THRESHOLDS.round(2)
    rivals = np.tril(nearest[:, None] == nearest, -1)
    counts = wanted[nearest][:, None]
    tp = claims & counts & ~(rivals @ claims)
    return Outcomes(tp, ~tp & (counts | ~claims))


def _coco(ious: np.ndarray, wanted: np.ndarray, crowd: np.ndarray) -> Outcomes:
    """Each takes the best box that is still free, and an unwanted one only if it must."""
    tp = np.zeros((len(ious), len(IOU_THRESHOLDS)), dtype=bool)
    fp, levels = np.ones_like(tp), np.arange(len(IOU_THRESHOLDS))
    free = np.ones((len(IOU_THRESHOLDS), len(wanted)), dtype=bool)
    for row in np.flatnonzero(ious.max(axis=1) >= IOU_THRESHOLDS[0]):
        merit = (free & (ious[row] >= IOU_THRESHOLDS[:, None])) * (ious[row] + wanted)
        best = len(wanted) - 1 - merit[:, ::-1].argmax(axis=1)  # of equals, the last
        taken = merit[levels, best] > 0
        tp[row], fp[row] = taken & wanted[best], ~taken
        free[levels, best] &= ~taken | crowd[best]
    return Outcomes(tp, fp)
