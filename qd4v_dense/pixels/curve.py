"""A segmenter's learning curve, from heads that learnt from more and more of the images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_core.reporting.learning_curves import as_curve
from qd4v_core.reporting.resampling import Resampler
from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.scores import resampled_miou


def curve_of(
    logits: Mapping[int, Tensor], calibration: Calibration, learner: str
) -> dict[str, Any] | None:
    """`logits` has, for each number of training images, a head's on the held-out locations.
    Each head is scored at its best balance.
    """
    images, places = calibration.images.cpu().unique(return_inverse=True)
    counts = calibration.counts.cpu().double()
    resampler, points = Resampler(range(len(images))), {}
    for count, own in logits.items():
        each = []
        for balance in calibration.balances:
            guess = (own + calibration.offsets(balance)).argmax(dim=1).cpu()
            tallies = _tallies(guess, counts, places, len(images))
            each.append(resampled_miou(tallies, resampler.times))
        points[count] = max(each, key=lambda scores: scores[0])
    return as_curve(points, resampler, "mIoU", learner)


def _tallies(guess: Tensor, counts: Tensor, places: Tensor, images: int) -> np.ndarray:
    """(images, 3, classes). `counts` has each location's pixels, and `places` its image."""
    tp, true, predicted = tallies = torch.zeros(3, images, counts.shape[1], dtype=torch.float64)
    tp.index_put_((places, guess), counts.gather(1, guess[:, None])[:, 0], accumulate=True)
    true.index_add_(0, places, counts)
    predicted.index_put_((places, guess), counts.sum(dim=1), accumulate=True)
    return tallies.transpose(0, 1).numpy()
