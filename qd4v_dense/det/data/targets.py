"""A view's labels, as the Instances that Detectron2's heads are trained on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, Keypoints
from torch import Tensor
from torch.nn import functional as F

from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.boxes.run_lengths import Bitmap
from qd4v_dense.det.data.schedule import View

_SIDE = 56  # twice that of the usual mask head's output
_LEAST_IN_A_TILE = 0.25  # of an object's box


class BoxedMasks:
    """Stands in for Detectron2's BitMasks, which take a whole image for each object.

    `masks` (n, S, S) are stretched over `frames` (n, 4). A frame whose ends are exchanged mirrors
    its mask, and one with no area stands for an object that has no outline.
    """

    def __init__(self, masks: Tensor, frames: Tensor) -> None:
        self.masks, self.frames = masks, frames

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, which: Any) -> BoxedMasks:
        return BoxedMasks(self.masks[which], self.frames[which])

    def to(self, *where: Any) -> BoxedMasks:
        return BoxedMasks(self.masks.to(*where), self.frames.to(*where))

    def nonempty(self) -> Tensor:
        return (self.frames[:, :2] != self.frames[:, 2:]).all(dim=1)

    def crop_and_resize(self, boxes: Tensor, side: int) -> Tensor:
        steps = (torch.arange(side, device=boxes.device)[:, None] + 0.5) / side
        places = boxes[:, None, :2] + steps * (boxes[:, None, 2:] - boxes[:, None, :2])
        starts, ends = self.frames[:, None, :2], self.frames[:, None, 2:]
        xs, ys = (2 * (places - starts) / (ends - starts) - 1).unbind(dim=2)
        grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[..., None]), dim=3)
        return F.grid_sample(self.masks[:, None].float(), grid, align_corners=False)[:, 0] > 127


def targets_of(
    truth: GroundTruth, view: View, size: tuple[int, int], mirror: Sequence[int]
) -> Instances:
    """`size` is the resized view's, before it is turned. `mirror` is each keypoint's partner."""
    left, top, width, height = view.crop or (0, 0, *truth.size)
    final = size[::-1] if view.transposed else size

    def placed(points: np.ndarray) -> np.ndarray:
        points = (points - (left, top)) * (size[0] / width, size[1] / height)
        points = points[..., ::-1] if view.transposed else points
        return np.where((view.mirrored, view.upside_down), np.subtract(final, points), points)

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).float()

    ends = np.sort(placed(truth.boxes.reshape(-1, 2, 2)), axis=1)
    inside = ends.clip(0, final)
    sides, whole = inside[:, 1] - inside[:, 0], (ends[:, 1] - ends[:, 0]).prod(axis=1)
    least = _LEAST_IN_A_TILE * whole * view.tile
    kept = np.flatnonzero(~truth.crowd & (sides > 1e-5).all(axis=1) & (sides.prod(axis=1) > least))
    boxes, classes = Boxes(tensor(inside[kept].reshape(-1, 4))), truth.classes[kept]
    instances = Instances(final[::-1], gt_boxes=boxes, gt_classes=torch.from_numpy(classes))
    if truth.masks is not None:
        own = [truth.masks[index] for index in kept.tolist()]
        frames = placed(np.array([x.corners for x in own], float).reshape(-1, 2, 2))
        masks = torch.cat([torch.zeros(0, _SIDE, _SIDE, dtype=torch.uint8), *map(_squared, own)])
        masks = masks.transpose(1, 2) if view.transposed else masks
        instances.gt_masks = BoxedMasks(masks, tensor(frames.reshape(-1, 4)))
    if truth.keypoints is not None:
        labelled = truth.keypoints[kept]
        labelled = labelled[:, list(mirror)] if view.reflected and mirror else labelled
        points = placed(labelled[..., :2])
        seen = labelled[..., 2:] * ((points >= 0) & (points <= final)).all(axis=2, keepdims=True)
        instances.gt_keypoints = Keypoints(tensor(np.concatenate([points, seen], axis=2)))
    return instances


def _squared(bitmap: Bitmap) -> Tensor:
    patch = torch.from_numpy(bitmap.patch() if bitmap.width else np.zeros((1, 1)))[None, None]
    square = F.interpolate(255 * patch.float(), (_SIDE, _SIDE), mode="bilinear", antialias=True)
    return square[0].round().byte()
