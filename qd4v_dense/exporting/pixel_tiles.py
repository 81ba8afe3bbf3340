"""`pixels.tiles.Tiling` for a trace, where an image's size is a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qd4v_dense.pixels.tiles import Tiling


def in_tiles(
    segment: Callable[[Tensor], Tensor], images: Any, tiling: Tiling
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    """From images (B, H, W, 3), the logits (B, classes, H, W) that `segment` gives tile by tile,
    and the three outputs that `loops.MAP_MARKS` names. An image that is not cut is one tile.
    """
    cuts = tiling.cuts(images.shape[1:3]).long()
    down, across = (_Axis(tiling, length, cuts) for length in images.shape[1:3])
    corners = torch.broadcast_tensors(down.starts[:, None], across.starts[None])
    tiles = torch.stack(corners, dim=2).reshape(-1, 2)
    first = tiles[0]
    top, left = first[0], first[1]
    found: Any = segment(images[:, top : top + down.side, left : left + across.side])

    # Before it is made a loop, the graph has only the first tile's logits here.
    count = found.shape[0] // images.shape[0]
    columns = torch.minimum(across.count, count)
    grid = found.reshape(count // columns, columns, images.shape[0], *found.shape[1:])
    rows = across.join(grid.permute(0, 2, 3, 4, 1, 5), 4)
    return down.join(rows.permute(1, 2, 0, 3, 4), 2), (tiles, first, found)


class _Axis:
    def __init__(self, tiling: Tiling, length: Any, cuts: Tensor) -> None:
        count, step = tiling.layout(length)
        self.margin = tiling.margin
        self.count = cuts * count + 1 - cuts
        step = cuts * step + (1 - cuts) * length
        self.side = torch.minimum(length, step + 2 * self.margin)
        self.starts = torch.minimum(torch.arange(self.count) * step, length - self.side)
        self.last_seam = (self.count - 1) * step + self.margin - (length - self.side)

    def join(self, tiles: Any, axis: int) -> Tensor:
        """The tiles lie along `axis`, and their pixels along the next. Their cores become one."""
        before, margin = (slice(None),) * axis, self.margin
        head = tiles[(*before, 0, slice(margin))]
        cores = tiles[(*before, slice(-1), slice(margin, -margin))]
        tail = tiles[(*before, -1, slice(self.last_seam, None))]
        shape = cores.shape
        middle = cores.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        return torch.cat([head, middle, tail], dim=axis)
