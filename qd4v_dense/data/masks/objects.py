"""Tells masks with a number for each object from masks with a number for each class."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from qd4v_core.errors import InputError
from qd4v_dense.data.masks.files import read_mask

OBJECTS = (
    "If each value is an object, add --cfg-options dataset.numbers=objects to learn the objects "
    "against the background."
)
_OPENED = 8
_VALUES_OF_EACH = 32
_MANY_IN_ALL, _MANY_IN_ONE = 64, 32  # more classes than a set without a list of them has


def require_classes_not_objects(
    values: Mapping[Path, Collection[int]], masks: Mapping[Path, Path], drawn_on: str
) -> None:
    """`values` and `masks` are by image. An object is one patch, where a class is often several."""
    numbers = {image: own for image, found in values.items() if (own := _objects_in(found))}
    each = list(numbers.values())
    if not each:
        return
    counted = _are_counted(each)
    exactly = all(len(own) == max(own) for own in each)
    if not (counted or _are_too_many(each)):
        return
    fullest = sorted(numbers, key=lambda image: -len(numbers[image]))[:_OPENED]
    if not (counted and exactly and len(numbers[fullest[0]]) >= 5):
        whole = [x for image in fullest for x in _are_whole(masks[image], image, drawn_on)]
        if np.mean(whole) < (0.7 if counted else 0.9):
            return
    raise InputError(
        f"Masks such as {masks[fullest[0]]} seem to have a number for each object, and not for "
        f"each class: that one has {len(numbers[fullest[0]])}.\n"
        "  To learn the objects against the background, add these flags:\n"
        "    --cfg-options dataset.numbers=objects\n"
        "  If each number is a class, name them all in classes.txt, or add these:\n"
        "    --cfg-options dataset.numbers=classes\n"
        "  To tell instances apart, export them as COCO's JSON for train-det."
    )


def _objects_in(found: Collection[int]) -> set[int]:
    """Less the background, and the usual values for no label."""
    return {x for x in found if x > 0 and (x not in (255, 65535) or x - 1 in found)}


def _are_counted(each: Sequence[set[int]]) -> bool:
    """Whether masks count up from 1 to different ends, with few gaps."""
    ends = [max(own) for own in each]
    filled = sum(map(len, each)) / sum(ends)
    if len(set(ends)) < 3 or 2 * ends.count(max(ends)) > len(ends):
        return False
    return filled == 1 or (filled >= 0.75 and max(ends) >= 5)


def _are_too_many(each: Sequence[set[int]]) -> bool:
    """As with a colour for each object, or numbers that go on from one mask to the next."""
    masks = Counter(value for own in each for value in own)
    never_again = len(each) > 2 and len(masks) >= 12 and masks.total() <= 1.1 * len(masks)
    return never_again or len(masks) > _MANY_IN_ALL or max(map(len, each)) > _MANY_IN_ONE


def _are_whole(mask: Path, image: Path, drawn_on: str) -> list[bool]:
    """For some of a mask's values, whether nine tenths of its pixels are one patch."""
    from scipy import ndimage

    codes = read_mask(mask, image, drawn_on).codes
    values, ranks = np.unique(codes, return_inverse=True)
    ranks = ranks.reshape(codes.shape) + 1
    boxes = ndimage.find_objects(ranks)
    wanted = _objects_in(set(values.tolist()))
    chosen = [rank for rank, value in enumerate(values.tolist(), 1) if value in wanted]
    whole = []
    for rank in chosen[:: len(chosen) // _VALUES_OF_EACH + 1]:
        patches, _ = ndimage.label(ranks[boxes[rank - 1]] == rank, np.ones((3, 3)))
        sizes = np.bincount(patches.ravel())[1:]
        whole.append(bool(sizes.max() >= 0.9 * sizes.sum()))
    return whole
