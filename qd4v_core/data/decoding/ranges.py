"""Chooses the values that are black and white, from a set of images of more than 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qd4v_core.data.decoding.samples import Samples

_KEPT = 2**15  # of each image's pixels
_TAIL = 0.001  # the fraction at each end that may be outliers
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_OVERSHOOT = 0.05  # of a usual range, as resampling and calibration leave it
# What programs fill empty areas with, whether or not they declare it.
_FILLS = (-32768, -32767, -9999, 32767, 65535)
_HUGE = 1e30
_MOST_BLENDED = 8  # bands
_ROWS = 64  # on which a band's noise is measured


class Levels(NamedTuple):
    """A sample of an image's valid `values`, and the `white` of their type."""

    values: np.ndarray
    white: int


def levels_of(samples: Samples) -> Levels:
    height, width = samples.values.shape[:2]
    step = math.ceil(math.sqrt(height * width / _KEPT))
    values = samples.values[::step, ::step]
    return Levels(values[samples.is_valid(values)], samples.white)


def choose_range(images: Sequence[Levels]) -> tuple[float, float]:
    """A sensor's usual range if the values cover half of it, and otherwise their own."""
    values = np.concatenate([image.values for image in images], dtype=np.float64)
    values = values[np.abs(values) < _HUGE]
    measured = values[~np.isin(values, _FILLS)]
    if measured.size and np.ptp(measured):
        values = measured
    if not values.size:
        return 0, images[0].white
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    if low == high:  # a flat ground, on which the few other values are all that there is to see
        low, high = values.min(), values.max()
    spread = high - low
    kept = values[(values >= low - spread) & (values <= high + spread)]
    least, most = float(kept.min()), float(kept.max())
    for white in _USUAL_WHITES:
        holds = low >= -_OVERSHOOT * white and high <= (1 + _OVERSHOOT) * white
        if holds and (most - least >= white / 2 or least == most):
            return 0, white
    if least == most:
        return least - abs(least), most + abs(most)
    digits = 3 - math.floor(math.log10(most - least))
    return round(least, digits), round(most, digits)


def suits_type(images: Sequence[Levels]) -> bool:
    """Whether images of one sample type need no other range than that type's."""
    white = images[0].white
    inside = all(((x.values >= 0) & (x.values <= white)).all() for x in images)
    return inside and choose_range(images) == (0, white)


def in_own_range(samples: Samples) -> np.ndarray:
    return samples.eight_bits("The image", choose_range([levels_of(samples)]))


def blended(samples: Samples) -> np.ndarray:
    """(H, W, 1) bytes. A band of mere noise counts for little, because a sensor's fixed pattern
    would make all its images alike.
    """
    height, width, count = samples.values.shape
    total, weights = np.zeros((height, width, 1), np.float32), 0.0
    for band in np.linspace(0, count - 1, min(count, _MOST_BLENDED), dtype=int):
        pixels = in_own_range(replace(samples, values=samples.values[..., band : band + 1]))
        weight = _smoothness(pixels) ** 2 + 1e-6
        total += np.float32(weight) * pixels
        weights += weight
    return np.rint(total / weights).astype(np.uint8)


def _smoothness(pixels: np.ndarray) -> float:
    """The correlation of neighbours in a row, or 0 if that is negative."""
    rows = pixels[:: max(1, len(pixels) // _ROWS), :, 0].astype(np.float32)
    rows -= rows.mean()
    return max(0.0, float((rows[:, 1:] * rows[:, :-1]).sum() / ((rows**2).sum() + 1e-6)))
