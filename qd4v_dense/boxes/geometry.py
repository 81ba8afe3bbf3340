"""Arithmetic on boxes that torchvision lacks, or that an exported graph could not hold."""

import torch
from torch import Tensor
from torchvision.ops import nms


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """Of each row of (n, 4) with the same row of the other."""
    shared = _areas(torch.cat([a[:, :2].maximum(b[:, :2]), a[:, 2:].minimum(b[:, 2:])], dim=1))
    return shared / (_areas(a) + _areas(b) - shared).clamp(min=1e-6)


def _areas(boxes: Tensor) -> Tensor:
    sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0)
    return sides[:, 0] * sides[:, 1]


def nms_by_group(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """As torchvision's ``batched_nms``, with no branch: each group has its own part of the plane.

    ONNX's operator drops scores of 0, which the traced graph therefore raises.
    """
    reach = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    ranks = scores + 1 if torch.jit.is_tracing() else scores
    return nms(boxes + (groups.float() * reach)[:, None], ranks, iou_threshold)
