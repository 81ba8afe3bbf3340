"""Shows an image by its own values alone, for comparing it with others before a run begins."""

from dataclasses import replace

import numpy as np

from qd4v_core.data.decoding.ranges import choose_range, levels_of
from qd4v_core.data.decoding.samples import Samples

_MOST_BLENDED = 8  # bands
_ROWS = 64  # on which a band's noise is measured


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
