"""Reads YOLO's labels, which are a text file for each image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qd4v_core.data import limits
from qd4v_core.data.decoding.texts import read_lines
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import split_pairs
from qd4v_core.data.splits import leave_out
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_dense.data.boxes.read_as import ReadAs
from qd4v_dense.data.boxes.records import Box, Labelled, corners_around
from qd4v_dense.data.formats.sidecars import Sidecars, pair_format
from qd4v_dense.data.formats.yolo_rows import find_skeleton, numbers_in
from qd4v_dense.data.formats.yolo_settings import Skeleton, read_settings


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
    skeleton = settings.skeleton or find_skeleton(files, read_as.coordinates)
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
            numbers = numbers_in(line)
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
