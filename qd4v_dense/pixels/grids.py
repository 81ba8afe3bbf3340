"""Moves values between the pixel grid and the coarser grids of feature maps.

As in mmsegmentation, a map is stretched over its image (``align_corners=False``).
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear (B, C, h, w) to (B, C, *size)."""
    if not torch.jit.is_tracing() and tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=False)


def resize_part(
    tile: Tensor,
    origin: Sequence[int],
    size: Sequence[int],
    target: Sequence[int],
    part: Sequence[range],
) -> Tensor:
    """Some rows and columns of what `resize` makes of a map of `size`, at the size `target`.

    `tile` (C, h, w) is the piece of that map that starts at `origin`, and must cover them.
    """
    for axis, (start, coarse, fine, wanted) in enumerate(
        zip(origin, size, target, part, strict=True), 1
    ):
        if coarse == fine:
            tile = tile.narrow(axis, wanted.start - start, len(wanted))
            continue
        index = torch.arange(wanted.start, wanted.stop, device=tile.device)
        neighbours, weights = taps(index, coarse, fine)
        low, high = (tile.index_select(axis, x - start) for x in neighbours.T)
        tile = low.lerp_(high, weights[:, 1:] if axis == 1 else weights[:, 1])
    return tile


def sampling_grid(finest: Tensor) -> tuple[int, int]:
    """The grid on which heads are solved, twice as fine as the finest map that they read.

    Predictions are upsampled, so locations between the map's own teach a head where edges fall.
    A grid finer still only adds sampling noise.
    """
    return 2 * finest.shape[-2], 2 * finest.shape[-1]


def read_locations(features: Tensor, locations: Tensor, size: Sequence[int]) -> Tensor:
    """What `resize` gives for (C, h, w) at some flat indices (n,), as (n, C), without the rest."""
    _, height, width = features.shape
    rows = features.permute(1, 2, 0).flatten(0, 1)
    ys, y_weights = taps(locations // size[1], height, size[0])
    xs, x_weights = taps(locations % size[1], width, size[1])
    corners = (ys[:, :, None] * width + xs[:, None]).flatten(1)
    weights = (y_weights[:, :, None] * x_weights[:, None]).flatten(1)
    return F.embedding_bag(corners, rows.contiguous(), per_sample_weights=weights, mode="sum")


def count_labels(mask: Tensor, size: Sequence[int], num_classes: int) -> Tensor:
    """(H, W) to (h * w, classes): each class's pixels at each location, less higher values."""
    row, column = (
        (2 * torch.arange(pixels, device=mask.device) + 1) * locations // (2 * pixels)
        for pixels, locations in zip(mask.shape, size, strict=True)
    )
    bins = (row[:, None] * size[1] + column) * (num_classes + 1) + mask.clamp(max=num_classes)
    counts = torch.bincount(bins.flatten(), minlength=size[0] * size[1] * (num_classes + 1))
    return counts.view(-1, num_classes + 1)[:, :-1].float()


def taps(index: Tensor, coarse: int, fine: int) -> tuple[Tensor, Tensor]:
    """For each fine index, its two coarse neighbours and their weights, both (n, 2)."""
    position = ((index + 0.5) * (coarse / fine) - 0.5).clamp(0, coarse - 1)
    low = position.long()
    weight = position - low
    neighbours = torch.stack([low, (low + 1).clamp(max=coarse - 1)], dim=1)
    return neighbours, torch.stack([1 - weight, weight], dim=1)
