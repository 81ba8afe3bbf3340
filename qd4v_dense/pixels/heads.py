"""The linear segmentation head, which the solver can fit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_dense.pixels.grids import resize


class _Level(nn.Module):
    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.classify = nn.Conv2d(channels, num_classes, 1, bias=False)
        nn.init.normal_(self.classify.weight, std=0.01)

    def forward(self, features: Tensor) -> Tensor:
        # With few channels last, upsampling and the softmax take four times as long on a CPU.
        return self.classify(self.norm(features)).contiguous()


class LinearHead(nn.Module):
    """Batch norm and a 1x1 convolution over several levels, upsampled and concatenated.

    Both commute with bilinear upsampling, so each level is classified at its own stride and only
    the logits are upsampled.
    """

    def __init__(self, channels: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.channels = list(channels)
        self.levels: Any = nn.ModuleList(_Level(width, num_classes) for width in channels)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Maps, finest first, to logits (B, classes, h, w) on the finest grid."""
        logits = self.bias[:, None, None]
        for level, features in zip(self.levels, maps, strict=True):
            logits = resize(level(features), maps[0].shape[-2:]) + logits
        return logits

    @torch.no_grad()
    def on_standardised(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias with which `assign` would leave its logits as they are."""
        weights, bias = [], self.bias.clone()
        for level in self.levels:
            norm, classify = level.norm, level.classify.weight.flatten(1)
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            weights.append(classify * scale)
            bias += classify @ (norm.bias - scale * norm.running_mean)
        weight = torch.cat(weights, dim=1)
        return weight * std, bias + weight @ mean

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor, mean: Tensor, std: Tensor) -> None:
        """Become ``weight @ ((location - mean) / std) + bias``, with `weight` (classes, D)."""
        pieces = (x.split(self.channels, dim=-1) for x in (weight, mean, std))
        for level, part, centre, scale in zip(self.levels, *pieces, strict=True):
            variance = scale.square()
            level.norm.running_mean.copy_(centre)
            level.norm.running_var.copy_(variance)
            level.norm.weight.copy_((variance + level.norm.eps).sqrt() / scale)
            level.norm.bias.zero_()
            level.classify.weight.copy_(part[:, :, None, None])
        self.bias.copy_(bias)
