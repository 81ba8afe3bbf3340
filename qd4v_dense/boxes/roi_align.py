"""RoIAlign as a sparse product, for the CPU, where torchvision's takes one channel at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def roi_align(
    maps: Tensor, rois: Tensor, size: tuple[int, int], scale: float, samples: int, aligned: bool
) -> Tensor:
    """As torchvision's: (B, C, H, W) and rows of image, x0, y0, x1, y1 to (rois, C, *size)."""
    _, channels, height, width = maps.shape
    corners = rois[:, 1:] * scale - 0.5 * aligned
    sides = corners[:, 2:] - corners[:, :2]
    sides = sides if aligned else sides.clamp(min=1)
    xs, across = _along(corners[:, 0], sides[:, 0], size[1], samples, width)
    ys, down = _along(corners[:, 1], sides[:, 1], size[0], samples, height)

    # A bin reads a rectangle of the map. These list each bin's rows, and then each row's columns.
    touched = (down > 0)[:, :, None, :].expand(-1, -1, size[1], -1)
    roi, i, j, y = touched.nonzero(as_tuple=True)
    weights = down[roi, i, y][:, None] * across[roi, j]
    starts = (rois[roi, 0].long() * height + ys[roi, i] + y) * width + xs[roi, j]
    row, x = weights.nonzero(as_tuple=True)
    bins = ((roi * size[0] + i) * size[1] + j)[row]

    locations = maps.permute(0, 2, 3, 1).reshape(-1, channels)
    count = len(rois) * size[0] * size[1]
    pooled = _Product.apply(locations, bins, starts[row] + x, weights[row, x], count)
    return pooled.view(len(rois), *size, channels).permute(0, 3, 1, 2)


def _along(
    start: Tensor, side: Tensor, bins: int, samples: int, locations: int
) -> tuple[Tensor, Tensor]:
    """Along one axis: each bin's first location (rois, bins), and its weights from there on."""
    step = (side / bins)[:, None, None]
    count = step.ceil() if samples <= 0 else torch.full_like(step, samples)
    index = torch.arange(max(1, int(count.max())))
    places = start[:, None, None] + torch.arange(bins)[:, None] * step
    places = places + (torch.minimum(index, count - 1) + 0.5) * step / count.clamp(min=1)
    weight = ((index < count) & (places >= -1) & (places <= locations)) / count.clamp(min=1)
    places = places.clamp(0, locations - 1)
    first = places[..., :1].floor()
    reach = torch.arange(int((places - first).max()) + 2)
    tents = (1 - ((places - first)[..., None] - reach).abs()).clamp(min=0)
    return first[..., 0].long(), (tents * weight[..., None]).sum(dim=2)


class _Product(torch.autograd.Function):
    """A sparse matrix, given by its entries in order of row, times a dense one."""

    @staticmethod
    def forward(
        ctx: Any, dense: Tensor, rows: Tensor, columns: Tensor, values: Tensor, count: int
    ) -> Tensor:
        ctx.save_for_backward(rows, columns, values)
        ctx.count = len(dense)
        return _multiply(dense.detach(), rows, columns, values, count)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, values = ctx.saved_tensors
        columns, order = columns.sort(stable=True)
        product = _multiply(
            grad_output.contiguous(), columns, rows[order], values[order], ctx.count
        )
        return product, None, None, None, None


def _multiply(dense: Tensor, rows: Tensor, columns: Tensor, values: Tensor, count: int) -> Tensor:
    offsets = torch.searchsorted(rows, torch.arange(count))
    return F.embedding_bag(columns, dense, offsets, mode="sum", per_sample_weights=values)
