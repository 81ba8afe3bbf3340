"""Tells whether YOLO's long rows are polygons, or boxes with keypoints, where no YAML file says."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from qd4v_core.data import limits
from qd4v_core.data.decoding.texts import read_lines
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.read_as import EITHER, for_detector, for_either
from qd4v_dense.data.formats.yolo_settings import Skeleton

_SAMPLED = 200


def numbers_in(line: str) -> list[float]:
    spaced = re.search(r"[^,\s]\s+[^,\s]", line)  # between spaces, a comma is a decimal one
    return [float(x) for x in (line.replace(",", ".").split() if spaced else line.split(","))]


def find_skeleton(paths: Sequence[Path], coordinates: str) -> Skeleton | None:
    """None for polygons and plain boxes. Rows that fit both readings are refused."""
    if coordinates == "polygons":
        return None
    rows, example = _long_rows(paths[:: 1 + len(paths) // _SAMPLED])
    if len({len(row) for row in rows}) != 1:
        if rows and coordinates == "keypoints":
            raise InputError(
                f"The rows of {example} and its like differ in length, so they cannot all have "
                "the same keypoints. Write `kpt_shape: [points, 2 or 3]` in data.yaml."
            )
        return None
    values = np.array(rows)
    rest = values[:, 4:]
    count = rest.shape[1]
    if count % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return Skeleton(count // 3, 3)  # every third says whether a point is visible
    # A model writes its confidence in place of the visibility.
    shapes = [Skeleton(count // columns, columns) for columns in (2, 3) if count % columns == 0]
    if not shapes:
        return None
    skeleton = max(shapes, key=lambda shape: _in_their_boxes(values, shape))
    if coordinates == "keypoints":
        return skeleton
    fit = _in_their_boxes(values, skeleton)
    if fit < 0.7 or _are_outlines(values):
        return None
    # In a polygon the box's size is a corner, which lies where the others do.
    size_apart = (np.abs(values[:, 2:4] - values[:, :2]) > 0.55 * values[:, 2:4]).any(axis=1)
    if coordinates == EITHER or (fit > 0.95 and size_apart.mean() > 0.5):
        return skeleton
    raise InputError(
        f"{example}: each row could be a polygon, or a box with {skeleton.points} keypoints. For "
        f"keypoints, write `kpt_shape: [{skeleton.points}, {skeleton.columns}]` in data.yaml, or "
        f"pass {for_detector('coordinates', 'keypoints')}. For polygons, pass "
        f"{for_either('coordinates', 'polygons')}."
    )


def _long_rows(paths: Sequence[Path]) -> tuple[list[list[float]], Path | None]:
    """Those with more than a box and its confidence, less their class, and a file with some."""
    rows: list[list[float]] = []
    example = None
    for path in paths:
        with suppress(InputError, ValueError):  # which is reported when it is read
            each = [numbers_in(line)[1:] for line in read_lines(path, limits.SMALL_FILE_MB)]
            rows += [row for row in each if len(row) > 5 and (np.abs(row) < 1e9).all()]
            if rows and example is None:
                example = path
    return rows, example


def _in_their_boxes(values: np.ndarray, skeleton: Skeleton) -> float:
    """The fraction of points that lie in their row's box, where that lies in the image."""
    centres, sizes = values[:, None, :2], values[:, None, 2:4]
    points = values[:, 4:].reshape(len(values), -1, skeleton.columns)[..., :2]
    inside = (np.abs(points - centres) <= 0.55 * sizes).all(axis=2) | ~points.any(axis=2)
    within_image = (np.abs(centres - 0.5) + sizes / 2 <= 0.55).all(axis=2)
    return float((inside & within_image).mean())


def _are_outlines(values: np.ndarray) -> bool:
    """Rectangles, or rows whose "box" is only two more corners of one small cluster."""
    corners = values[:, : values.shape[1] // 2 * 2].reshape(len(values), -1, 2)
    if corners.shape[1] > 4 and (corners[:, 0] == corners[:, -1]).all():
        return True  # each ring is closed
    if corners.shape[1] == 4:
        diagonals_apart = corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]
        if (np.abs(diagonals_apart) < 2e-3).all():
            return True
    return bool((np.ptp(corners, axis=1) < 0.5 * values[:, 2:4]).all(axis=1).mean() > 0.5)
