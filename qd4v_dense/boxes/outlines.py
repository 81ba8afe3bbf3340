"""A promptable model's outlines of boxes, and how they change those boxes, their scores and masks.

An outline is a square of logits over its box's frame, which is the box with a margin.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qd4v_dense.boxes.geometry import nms_by_group, paired_iou
from qd4v_dense.data.boxes.detections import Detections

SIDE = 56  # of an outline, and of a refined mask
ABSENT = -30.0  # the logit of what lies outside the image
_MARGIN = 0.25  # of a box's side, at each end
_SAME_OBJECT = 0.3  # the least IoU of a box with its outline's box
_STRETCH = 1.5  # pixels by which an outline that is the whole mask may be stretched to its box
_DUPLICATES = 0.55  # the IoU above which two refined boxes are one object


class Rule(NamedTuple):
    """What held-out images decide. As it starts, it changes nothing.

    A box moves by `box_weight` towards the box around its outline's logits above `box_level`. A
    mask takes `mask_weight` of the outline at `mask_level`. A score's logit gains `trust` times
    what the outline's expected IoU has over the `usual` one, and is then calibrated by `slope` and
    `shift`.
    """

    box_weight: float = 0.0
    box_level: float = 0.0
    mask_weight: float = 0.0
    mask_level: float = 0.0
    trust: float = 0.0
    usual: float = 0.0
    slope: float = 1.0
    shift: float = 0.0

    @property
    def has_weight(self) -> bool:
        return self.box_weight > 0 or self.mask_weight > 0


def frames_of(boxes: Tensor) -> Tensor:
    margins = _MARGIN * (boxes[:, 2:] - boxes[:, :2])
    return boxes + torch.cat([-margins, margins], dim=1)


def resampled(values: Tensor, over: Tensor, onto: Tensor, outside: float = 0.0) -> Tensor:
    """`values` (n, H, W) lie `over` boxes. Gives (n, S, S) of them, bilinearly, `onto` others."""
    centres = (torch.arange(SIDE, device=values.device) + 0.5) / SIDE
    weights = []
    for axis, length in ((1, values.shape[1]), (0, values.shape[2])):
        start, end = onto[:, axis, None], onto[:, axis + 2, None]
        first, last = over[:, axis, None], over[:, axis + 2, None]
        places = (start + centres * (end - start) - first) / (last - first).clamp(min=1e-6)
        cells = torch.arange(length, device=values.device).float()
        within = (places * (cells[-1] + 1) - 0.5).clamp(min=0).minimum(cells[-1])
        tents = (1 - (within[:, :, None] - cells).abs()).clamp(min=0)
        weights.append(tents * ((places >= 0) & (places <= 1)).float()[:, :, None])
    down, across = weights
    return down @ (values - outside) @ across.transpose(1, 2) + outside


def boxes_around(outlines: Tensor, frames: Tensor, level: float) -> Tensor:
    """Each edge is where the outline first passes the `level`, to a fraction of a cell."""
    before = torch.ones(SIDE, SIDE, device=outlines.device).tril()
    starts, ends = [], []
    for axis in (1, 2):
        reached = torch.sigmoid(2 * (outlines.max(dim=axis).values - level))[:, None]
        starts.append(1 - (reached * before).max(dim=2).values.mean(dim=1))
        ends.append((reached * before.T).max(dim=2).values.mean(dim=1))
    sides = (frames[:, 2:] - frames[:, :2]).repeat(1, 2)
    found = frames[:, :2].repeat(1, 2) + sides * torch.stack([*starts, *ends], dim=1)
    return torch.cat([found[:, :2], found[:, 2:].maximum(found[:, :2])], dim=1)


def refined(found: Detections, rule: Rule) -> Detections:
    """`found` has outlines, and the result has none. With no masks, it gets them if the rule gives
    them weight.
    """
    assert found.outlines is not None and found.qualities is not None
    outlines, frames, asked = found.outlines.float(), frames_of(found.boxes), found.qualities >= 0
    tight = boxes_around(outlines, frames, rule.box_level)
    agrees = (paired_iou(found.boxes, tight) > _SAME_OBJECT).float()
    boxes = found.boxes + rule.box_weight * agrees[:, None] * (tight - found.boxes)

    masks, chances = None, torch.sigmoid(outlines - rule.mask_level)
    if found.masks is not None:
        heads = resampled(found.masks.float() / 255, found.boxes, boxes)
        change = agrees[:, None, None] * (resampled(chances, frames, boxes) - heads)
        masks = _as_bytes(heads + rule.mask_weight * change)
    elif rule.mask_weight:
        misses = boxes_around(outlines, frames, rule.mask_level) - boxes
        shown = boxes + agrees[:, None] * misses.clamp(-_STRETCH, _STRETCH)
        masks = _as_bytes(resampled(chances, frames, shown))

    odds = found.scores.double().clamp(1e-9, 1 - 1e-9)
    logits = (odds / (1 - odds)).log().float()
    logits = logits + rule.trust * asked.float() * (found.qualities - rule.usual)
    scores = torch.sigmoid(rule.slope * logits + rule.shift) * (found.scores > 0).float()

    changed = Detections(boxes, scores, found.classes, masks, found.keypoints)
    if not rule.box_weight:
        return changed
    return changed.select(nms_by_group(boxes, scores, found.classes, _DUPLICATES))


def _as_bytes(chances: Tensor) -> Tensor:
    return (255 * chances).round().byte()
