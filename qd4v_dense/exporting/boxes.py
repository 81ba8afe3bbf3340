"""Fusing boxes and pasting masks, as loops that ONNX can hold however many objects there are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qd4v_dense.boxes.fusion import BoxFusion
from qd4v_dense.boxes.masks import MOST_PIXELS
from qd4v_dense.data.boxes.detections import Detections


def fused(fusion: BoxFusion, outputs: Sequence[tuple[int, Detections]]) -> Detections:
    """What `fusion` gives for these detectors, by their numbers, and then one box with a score
    of 0, so that no later layer gets an empty batch.
    """
    weights = (fusion.weights / fusion.weights.sum()).tolist()
    calibration = fusion.calibration.tolist()
    rows = [torch.tensor([[0.0, 0, 1, 1, 0, -1]])]
    for index, (boxes, scores, classes, *_) in outputs:
        slope, shift = calibration[index]
        votes = weights[index] * torch.sigmoid(slope * _logits(scores) + shift)
        rows.append(torch.cat([boxes, votes[:, None], classes[:, None].float()], dim=1))
    ranked = torch.cat(rows)
    ranked = ranked[ranked[:, 4].sort(descending=True).indices]
    votes = ranked[:, 4:5]
    sums = torch.cat([votes * ranked[:, :4], votes, torch.ones_like(votes)], dim=1)
    if len(fusion.weights) > 1:  # one detector's own boxes overlap too little to be joined
        sums = torch.jit.script(_cluster)(ranked[:, :4], sums, ranked[:, 5], fusion.overlap.float())
    scores = (sums[:, 4] * (len(outputs) / sums[:, 5].clamp(min=1)).clamp(max=1)).clamp(max=1)
    best = scores.sort(descending=True).indices[: fusion.most]
    best = best[scores[best] > 0]
    classes = ranked[best, 5]
    own = fusion.class_calibration[classes.long().clamp(max=len(fusion.class_calibration) - 1)]
    chances = torch.sigmoid(own[:, 0] * _logits(scores[best]) + own[:, 1])
    found = torch.cat([sums[best, :4] / sums[best, 4:5], chances[:, None], classes[:, None]], 1)
    found = torch.cat([found[chances.sort(descending=True).indices], rows[0].clamp(min=0)])
    return Detections(found[:, :4], found[:, 4], found[:, 5].long())


def _logits(scores: Tensor) -> Tensor:
    scores = scores.double().clamp(1e-9, 1 - 1e-9)
    return (scores / (1 - scores)).log().float()


def _cluster(boxes: Tensor, parts: Tensor, classes: Tensor, threshold: Tensor) -> Tensor:
    """In the row of each cluster's first box: the sum of its `parts`, which are a box's voted
    corners, its vote, and 1.
    """
    sums, places = torch.zeros_like(parts), torch.arange(parts.size(0))
    for index in range(parts.size(0)):
        box, means = boxes[index], sums[:, :4] / sums[:, 4:5].clamp(min=1e-30)
        sides = (torch.minimum(means[:, 2:], box[2:]) - torch.maximum(means[:, :2], box[:2])).clamp(
            min=0.0
        )
        shared = sides.prod(dim=1)
        both = (means[:, 2:] - means[:, :2]).prod(dim=1) + (box[2:] - box[:2]).prod(dim=0)
        best, row = (shared / (both - shared) * (classes == classes[index]).float()).max(dim=0)
        chosen = places == torch.where(best > threshold, row, places[index])
        sums = sums + chosen.float()[:, None] * parts[index]
    return sums


def pasted(masks: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """As `boxes.masks.paste`, from bytes (n, S, S) to booleans (n, height, width), for an image of
    this width and height. Where that would be too large, the result is (n, 0, 0).
    """
    return torch.jit.script(_one_by_one)(masks.float(), boxes, size, torch.tensor(MOST_PIXELS))


def _one_by_one(masks: Tensor, boxes: Tensor, size: Tensor, most: Tensor) -> Tensor:
    """So that only one mask at a time is held as floats."""
    fits = (size[0] * size[1] * masks.size(0) <= most).long()
    width, height, count = int(size[0] * fits), int(size[1] * fits), int(fits * masks.size(0))
    each = [torch.zeros([masks.size(0) - count, height, width], dtype=torch.bool)]
    for index in range(count):
        box = boxes[index]
        down = _stretching(box[1], box[3], height, masks.size(1))
        across = _stretching(box[0], box[2], width, masks.size(1))
        each.append((down @ masks[index] @ across.transpose(0, 1) >= 127.5).unsqueeze(0))
    return torch.cat(each)


def _stretching(start: Tensor, end: Tensor, pixels: int, side: int) -> Tensor:
    """(pixels, side)."""
    centres = torch.arange(pixels).float() + 0.5
    own = (centres - start) * (side / (end - start).clamp(min=1e-6)) - 0.5
    weights = (1 - (own.unsqueeze(1) - torch.arange(side).float()).abs()).clamp(min=0.0)
    near = torch.logical_and(centres > start.floor() - 1, centres < end.floor() + 2)
    return weights * near.unsqueeze(1).float()
