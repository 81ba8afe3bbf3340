"""Reads YOLO's labels, which are a text file for each image."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from qd4v_core.data import limits
from qd4v_core.data.decoding.texts import read_lines
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import split_pairs
from qd4v_core.data.splits import leave_out
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_dense.data.boxes.read_as import EITHER, ReadAs, for_detector, for_either
from qd4v_dense.data.boxes.records import Box, Labelled, corners_around
from qd4v_dense.data.formats.sidecars import Sidecars, pair_format
from qd4v_dense.data.formats.yolo_settings import Skeleton, read_settings

_SAMPLED = 200


def find(tree: Tree, wanted: Sequence[str], read_as: ReadAs) -> Sidecars | None:
    pairing = pair_format(tree, "yolo", ".txt")
    if not pairing.labels:
        return None
    files = [file.path for file in pairing.labels.values()]
    settings = read_settings(tree, {path.parent for path in files})
    pairing = replace(pairing, images=[settings.placed(file) for file in pairing.images])
    lists = settings.lists or find_lists(tree)
    splits = split_pairs(tree.root, pairing, lists, wanted, "text file", optional=True)
    if settings.skips_missing and read_as.empty_images != "background":
        missing = [x.image for pairs in splits.values() for x in pairs if x.labels is None]
        leave_out(missing, "no text file, as skip_if_label_file_missing asks")
        splits = {name: [x for x in pairs if x.labels] for name, pairs in splits.items()}
    skeleton = settings.skeleton or _find_skeleton(files, read_as.coordinates)
    if skeleton:
        log.info("Each row is a box and then keypoints.")

    def read(path: Path, image: Path) -> Labelled:
        return read_labels(path, image, settings.names[path.parent], skeleton)

    return Sidecars(splits, pairing, read)


def read_labels(
    path: Path, image: Path, names: Mapping[int, str] | None, skeleton: Skeleton | None = None
) -> Labelled:
    """A line is a class's number, and then a box's centre and size, or a polygon's corners. With
    a `skeleton`, keypoints follow the box.
    """
    boxes = []
    for line in read_lines(path, limits.SMALL_FILE_MB):
        try:
            numbers = _numbers_in(line)
            box = _box(numbers[:5] if skeleton else numbers, names)
            if skeleton and numbers[5:]:
                box = box._replace(keypoints=skeleton.pose(int(numbers[0]), numbers[5:]))
            boxes.append(box)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path}: in `{line:.60}`, {error}. Correct it.") from None
    return Labelled(image, path, None, boxes, relative=True, numbering=names)


def _box(numbers: Sequence[float], names: Mapping[int, str] | None) -> Box:
    label, *values = numbers
    if not all(map(math.isfinite, numbers)) or label < 0 or label % 1:
        raise ValueError("the class is not a whole number from 0, or a number is not finite")
    if names is not None and label not in names:
        raise ValueError(f"the class has no name: there are {len(names)}, counted from 0")
    if len(values) < 4:
        raise ValueError("there are fewer than five numbers")
    if max(values) > 2:
        raise ValueError("the coordinates are not fractions of the image's size, from 0 to 1")
    name = str(int(label)) if names is None else names[int(label)]
    if len(values) < 6:  # a fifth is a model's confidence
        x, y = values[:2]
        width, height = map(abs, values[2:4])  # negative, if it was drawn upwards or leftwards
        return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    polygon = values[: len(values) // 2 * 2]
    return Box(name, corners_around(polygon), outline=[polygon])


def _numbers_in(line: str) -> list[float]:
    spaced = re.search(r"[^,\s]\s+[^,\s]", line)  # between spaces, a comma is a decimal one
    return [float(x) for x in (line.replace(",", ".").split() if spaced else line.split(","))]


def _find_skeleton(paths: Sequence[Path], coordinates: str) -> Skeleton | None:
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
            each = [_numbers_in(line)[1:] for line in read_lines(path, limits.SMALL_FILE_MB)]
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
