"""Reads YOLO's labels, which are a text file for each image."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from qd4v_dense.data.boxes.records import Box, Labelled, corners_around
from qd4v_dense.data.formats.sidecars import Sidecars, pair_format
from qd4v_dense.data.formats.yolo_settings import Skeleton, read_settings
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.data import limits
from qd4v_pretrain.data.decoding.texts import read_lines
from qd4v_pretrain.data.finding.tree import Tree
from qd4v_pretrain.data.lists import find_lists
from qd4v_pretrain.data.pairing import split_pairs

_SAMPLED = 200


def find(tree: Tree, wanted: Sequence[str]) -> Sidecars | None:
    pairing = pair_format(tree, "yolo", ".txt")
    if not pairing.labels:
        return None
    files = [file.path for file in pairing.labels.values()]
    settings = read_settings(tree, {path.parent for path in files})
    pairing = replace(pairing, images=[settings.placed(file) for file in pairing.images])
    lists = settings.lists or find_lists(tree)
    splits = split_pairs(tree.root, pairing, lists, wanted, "text file", optional=True)
    skeleton = settings.skeleton or _guess_skeleton(files[:: 1 + len(files) // _SAMPLED])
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
            numbers = _numbers(line)
            box = _box(numbers[: 5 if skeleton else None], names)
            if skeleton and numbers[5:]:
                box = box._replace(keypoints=skeleton.pose(int(numbers[0]), numbers[5:]))
            boxes.append(box)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path}: in `{line:.60}`, {error}. Correct it.") from None
    return Labelled(image, path, None, boxes, relative=True)


def _numbers(line: str) -> list[float]:
    spaced = re.search(r"[^,\s]\s+[^,\s]", line)  # between spaces, a comma is a decimal one
    return [float(x) for x in (line.replace(",", ".").split() if spaced else line.split(","))]


def _guess_skeleton(paths: Sequence[Path]) -> Skeleton | None:
    """Without ``kpt_shape``, a box with keypoints has to be told from a polygon by its numbers."""
    rows = []
    for path in paths:
        with suppress(InputError, ValueError):  # which is reported when it is read
            rows += [_numbers(line)[1:] for line in read_lines(path, limits.SMALL_FILE_MB)]
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < 6:
        return None
    values = np.array(rows)
    centres, sizes, rest = values[:, None, :2], values[:, None, 2:4], values[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return Skeleton(rest.shape[1] // 3, 3)  # every third says whether a point is visible
    if rest.shape[1] % 2 or rest.shape[1] < 4 or not np.isfinite(values).all():
        return None
    points = rest.reshape(len(rows), -1, 2)
    inside = (np.abs(points - centres) <= 0.55 * sizes).all(axis=2) | ~points.any(axis=2)
    # In a polygon the second pair is a corner, which lies where the others do.
    second_apart = (np.abs(sizes - centres) > 0.55 * sizes).any(axis=2)
    within_image = np.abs(centres - 0.5) + sizes / 2 <= 0.51
    posed = inside.mean() > 0.95 and within_image.all() and second_apart.mean() > 0.5
    return Skeleton(points.shape[1], 2) if posed else None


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
        x, y, width, height = values[:4]
        return Box(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    polygon = values[: len(values) // 2 * 2]
    return Box(name, corners_around(polygon), outline=[polygon])
