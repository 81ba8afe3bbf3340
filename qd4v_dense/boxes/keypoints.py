"""Detected keypoints: where heatmaps put them, and how near they are to labelled ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_REACH = 3  # locations of a heatmap, to each side of its peak


def read_heatmaps(chances: Tensor, boxes: Tensor) -> Tensor:
    """(n, K, S, S) probabilities over (n, 4) boxes, to (n, K, 3): x, y and a score.

    A keypoint is the centre of the most probable window, and its score is that probability.
    """
    count, keypoints, side, _ = chances.shape
    if not count:
        return chances.new_zeros(0, keypoints, 3)
    windows = F.avg_pool2d(chances, 2 * _REACH + 1, 1, _REACH) * (2 * _REACH + 1) ** 2
    scores, peaks = windows.flatten(2).max(dim=2)
    places = torch.arange(side, device=chances.device)
    rows, columns = ((places - x[..., None]).abs() <= _REACH for x in (peaks // side, peaks % side))
    near = chances * (rows[..., None] & columns[..., None, :])
    centres = [(near.sum(dim=axis) * (places + 0.5)).sum(dim=2) / scores for axis in (2, 3)]
    starts, sides = boxes[:, None, :2], boxes[:, None, 2:] - boxes[:, None, :2]
    return torch.cat([starts + sides * torch.stack(centres, dim=2) / side, scores[..., None]], 2)


def similarities(
    found: np.ndarray,
    labelled: np.ndarray,
    boxes: np.ndarray,
    areas: np.ndarray,
    sigmas: Sequence[float],
) -> np.ndarray:
    """COCO's object keypoint similarity of (n, K, 3) with (m, K, 3), as (n, m).

    For an object with no labelled keypoint, distances are to a box of three times its sides.
    """
    points, visible = found[:, None, :, :2], labelled[..., 2] > 0
    sides = boxes[:, None, 2:] - boxes[:, None, :2]
    nearest = points.clip(boxes[:, None, :2] - sides, boxes[:, None, 2:] + sides)
    bare = ~visible.any(axis=1, keepdims=True)
    squares = ((points - np.where(bare[..., None], nearest, labelled[..., :2])) ** 2).sum(axis=3)
    each = np.exp(-squares / (8 * np.square(sigmas) * (areas[:, None] + np.spacing(1))))
    return (each * (visible | bare)).sum(axis=2) / (visible | bare).sum(axis=1)
