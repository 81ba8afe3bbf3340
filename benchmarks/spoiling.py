"""Ways to spoil a mask or an image's boxes. Each takes its labels, another's and a generator.

The audit's scores were tuned with the ways in `KNOWN`. The others they met only in the tests, on
generated labels.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy import ndimage

Chance = np.random.Generator
Way = Callable[[np.ndarray, np.ndarray, Chance], np.ndarray]
KNOWN = ("shifted", "mirrored", "swapped", "missing", "loose")
IGNORED = 255


def _by_size(mask: np.ndarray) -> np.ndarray:
    """Its classes, the commonest first."""
    values, counts = np.unique(mask[mask != IGNORED], return_counts=True)
    return values[np.argsort(-counts)]


def _direction(chance: Chance) -> np.ndarray:
    angle = chance.uniform(0, 2 * np.pi)
    return np.array([np.cos(angle), np.sin(angle)])


def _shifted(mask: np.ndarray, _: np.ndarray, chance: Chance) -> np.ndarray:
    step = chance.uniform(0.04, 0.1) * max(mask.shape) * _direction(chance)
    return ndimage.shift(mask, step, order=0, mode="nearest")


def _swapped(mask: np.ndarray, _: np.ndarray, chance: Chance) -> np.ndarray:
    a, b = chance.choice([*_by_size(mask), 0, 1][: max(2, min(3, len(_by_size(mask))))], 2, False)
    return np.where(mask == a, b, np.where(mask == b, a, mask))


def _missing(mask: np.ndarray, _: np.ndarray, __: Chance) -> np.ndarray:
    first, second = [*_by_size(mask), 0][:2]
    return np.where(mask == second, first, mask)


def _resized(mask: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(mask).resize(like.shape[::-1], Image.Resampling.NEAREST))


def _grown(mask: np.ndarray, _: np.ndarray, __: Chance) -> np.ndarray:
    second = [*_by_size(mask), 0][1]
    near = ndimage.distance_transform_edt(mask != second) < 0.04 * max(mask.shape)
    return np.where(near, second, mask)


def _blotted(mask: np.ndarray, _: np.ndarray, chance: Chance) -> np.ndarray:
    top, left = (chance.integers(side // 2) for side in mask.shape)
    blotted = mask.copy()
    blotted[top : top + len(mask) // 2, left : left + mask.shape[1] // 2] = _by_size(mask)[-1]
    return blotted


OF_MASKS: dict[str, Way] = {
    "shifted": _shifted,
    "mirrored": lambda mask, *_: mask[:, ::-1],
    "swapped": _swapped,
    "missing": _missing,
    "another image's": lambda mask, other, _: _resized(other, mask),
    "turned": lambda mask, *_: mask[::-1, ::-1],
    "zoomed": lambda x, *_: _resized(x[: len(x) * 4 // 5, : x.shape[1] * 4 // 5], x),
    "grown": _grown,
    "blotted": _blotted,
}


# Boxes are rows of YOLO's: the class, the centre and the size, as fractions of the image's.
def _half(boxes: np.ndarray, chance: Chance) -> np.ndarray:
    return chance.permutation(len(boxes)) < max(1, len(boxes) // 2)


def _moved(boxes: np.ndarray, _: np.ndarray, chance: Chance) -> np.ndarray:
    step = chance.uniform(0.3, 0.6) * np.median(boxes[:, 3:], axis=0) * _direction(chance)
    return boxes + np.r_[0, step, 0, 0]


def _renamed(boxes: np.ndarray, other: np.ndarray, chance: Chance) -> np.ndarray:
    count = max(2, int(max(boxes[:, 0].max(), other[:, 0].max())) + 1)
    classes = (boxes[:, 0] + _half(boxes, chance) * chance.integers(1, count)) % count
    return np.c_[classes, boxes[:, 1:]]


def _invented(boxes: np.ndarray, _: np.ndarray, chance: Chance) -> np.ndarray:
    more = boxes[_half(boxes, chance)]
    return np.r_[boxes, np.c_[more[:, 0], chance.uniform(0.1, 0.9, (len(more), 2)), more[:, 3:]]]


def _sized(boxes: np.ndarray, factor: float) -> np.ndarray:
    return boxes * [1, 1, 1, factor, factor]


OF_BOXES: dict[str, Way] = {
    "shifted": _moved,
    "swapped": _renamed,
    "missing": lambda boxes, _, chance: boxes[~_half(boxes, chance)],
    "loose": lambda boxes, _, chance: _sized(boxes, chance.uniform(1.3, 1.7)),
    "another image's": lambda _, other, __: other,
    "upside down": lambda boxes, *_: boxes * [1, 1, -1, 1, 1] + [0, 0, 1, 0, 0],
    "tight": lambda boxes, _, chance: _sized(boxes, chance.uniform(0.55, 0.75)),
    "invented": _invented,
    "rescaled": lambda boxes, *_: boxes * [1, 0.85, 0.85, 0.85, 0.85],
}
