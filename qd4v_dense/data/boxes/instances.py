"""Checks objects' outlines and keypoints against their image, and turns them upright."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from qd4v_core.data.decoding.frames import Frame
from qd4v_core.errors import InputError, some
from qd4v_dense.data.boxes import outlines
from qd4v_dense.data.boxes.poses import points_of
from qd4v_dense.data.boxes.records import Box, Labelled, Pose
from qd4v_dense.data.boxes.run_lengths import EMPTY, Bitmap

NO_OUTLINE = "Objects with no outline, which serve as boxes only"
NO_PIXEL = "Outlines that enclose no pixel, whose objects serve as boxes only"
BEYOND_THE_IMAGE = "Keypoints outside the image, taken as not labelled"
BEYOND_THE_BOX = "Keypoints outside their object's box, where no head can put them"
WARNINGS = (NO_OUTLINE, NO_PIXEL, BEYOND_THE_BOX)


def masks_of(
    item: Labelled, boxes: Sequence[Box], frame: Frame, counts: Counter[str]
) -> list[Bitmap]:
    masks = []
    for box in boxes:
        mask = EMPTY
        if outlined := outlines.is_outlined(box):
            with _naming(item, box, "outline"):
                mask = outlines.paint_outline(box.outline, frame.size, item.relative)
        if not mask.width:
            counts[NO_PIXEL if outlined else NO_OUTLINE] += 1
        masks.append(outlines.upright(mask, frame))
    return masks


def keypoints_of(
    item: Labelled,
    boxes: Sequence[Box],
    corners: np.ndarray,
    frame: Frame,
    names: Sequence[str],
    counts: Counter[str],
) -> np.ndarray:
    """(boxes, names, 3). `corners` are the boxes' in the upright image."""
    found = np.zeros((len(boxes), len(names), 3))
    for row, box in zip(found, boxes, strict=True):
        if box.keypoints:
            with _naming(item, box, "list of keypoints"):
                for name, point in zip(box.keypoints.names, points_of(box.keypoints), strict=True):
                    if name not in names:
                        raise ValueError(f"'{name}' is not among the keypoints {some(names)}")
                    row[list(names).index(name)] = point
    points = frame.points(found[..., :2] * (frame.size if item.relative else 1))
    labelled = found[..., 2] > 0
    inside = labelled & ((points >= 0) & (points <= frame.upright)).all(axis=2)
    counts[BEYOND_THE_IMAGE] += int((labelled & ~inside).sum())
    slack = 0.1 * (corners[:, None, 2:] - corners[:, None, :2])
    beyond = (points < corners[:, None, :2] - slack) | (points > corners[:, None, 2:] + slack)
    counts[BEYOND_THE_BOX] += int((inside & beyond.any(axis=2)).sum())
    return np.concatenate([points, found[..., 2:]], axis=2) * inside[..., None]


def broken_labels(items: Sequence[Labelled], with_outlines: bool) -> list[str]:
    """What can be told without the images."""
    problems = []
    for item, box in ((own, x) for own in items for x in own.boxes):
        try:
            with _naming(item, box, "list of keypoints"):
                points_of(box.keypoints or Pose([], []))
            if with_outlines and item.size and outlines.is_outlined(box):
                with _naming(item, box, "outline"):
                    outlines.paint_outline(box.outline, item.size, item.relative)
        except InputError as error:
            problems.append(str(error))
    return problems


@contextmanager
def _naming(item: Labelled, box: Box, what: str) -> Iterator[None]:
    try:
        yield
    except outlines.FAULTS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{item.source}: a '{box.name}' of {item.image.name} has a broken {what} ({cause}). "
            "Correct or remove it."
        ) from None
