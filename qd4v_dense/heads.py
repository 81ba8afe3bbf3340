"""A linear segmentation head for each output of an ensemble, and their fusion."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from qd4v_dense.grids import resize


class _Level(nn.Module):
    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.classify = nn.Conv2d(channels, num_classes, 1, bias=False)
        nn.init.normal_(self.classify.weight, std=0.01)

    def forward(self, features: Tensor) -> Tensor:
        return self.classify(self.norm(features))


class LinearHead(nn.Module):
    """Batch norm and a 1x1 convolution over several levels, upsampled and concatenated.

    Both commute with bilinear upsampling, so each level is classified at its own stride and only
    the logits are upsampled.
    """

    def __init__(self, channels: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.channels = list(channels)
        self.levels = nn.ModuleList(_Level(width, num_classes) for width in channels)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Maps, finest first, to logits (B, classes, h, w) on the finest grid."""
        logits = self.bias[:, None, None]
        for level, features in zip(self.levels, maps, strict=True):
            logits = resize(level(features), maps[0].shape[-2:]) + logits
        return logits

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor, mean: Tensor, std: Tensor) -> None:
        """Become ``weight @ ((cell - mean) / std) + bias``, with `weight` (classes, D)."""
        pieces = (x.split(self.channels, dim=-1) for x in (weight, mean, std))
        for level, part, centre, scale in zip(self.levels, *pieces, strict=True):
            variance = scale.square()
            level.norm.running_mean.copy_(centre)
            level.norm.running_var.copy_(variance)
            level.norm.weight.copy_((variance + level.norm.eps).sqrt() / scale)
            level.norm.bias.zero_()
            level.classify.weight.copy_(part[:, :, None, None])
        self.bias.copy_(bias)


class FusedHeads(nn.Module):
    """One `LinearHead` for each output, and the weights that fuse their probabilities.

    `channels` are those of one head's levels. The last level is the output's own and the others
    are the trunk's, so `maps` is always the trunk's levels and then one map for each output.
    """

    weights: Tensor
    class_pixels: Tensor

    def __init__(self, channels: Sequence[int], num_outputs: int, num_classes: int) -> None:
        super().__init__()
        self.channels, self.num_classes = tuple(channels), num_classes
        self.each = nn.ModuleList(LinearHead(channels, num_classes) for _ in range(num_outputs))
        self.register_buffer("weights", torch.full((num_outputs,), 1 / num_outputs))
        # How much of each class the heads were trained on.
        self.register_buffer("class_pixels", torch.zeros(num_classes, dtype=torch.long))

    @property
    def heads(self) -> list[LinearHead]:
        return [head for head in self.each if isinstance(head, LinearHead)]

    @property
    def width(self) -> int:
        """The channels of all maps together."""
        return sum(self.channels[:-1]) + len(self.each) * self.channels[-1]

    def columns(self, output: int) -> list[slice]:
        """Where each of a head's levels lies among the channels of all maps."""
        starts = [sum(self.channels[:level]) for level in range(len(self.channels))]
        starts[-1] += output * self.channels[-1]
        return [slice(a, a + width) for a, width in zip(starts, self.channels, strict=True)]

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Each output's logits (B, classes, h, w)."""
        shared = maps[: len(self.channels) - 1]
        return [head([*shared, x]) for head, x in zip(self.each, maps[len(shared) :], strict=True)]

    def fuse(self, logits: Iterable[Tensor]) -> Tensor:
        """The weighted sum of the outputs' probabilities. Takes the logits one at a time."""
        total = None
        for weight, own in zip(self.weights, logits, strict=True):
            share = own.softmax(dim=1)
            total = weight * share if total is None else total.addcmul_(share, weight)
        assert total is not None
        return total
