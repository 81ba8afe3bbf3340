"""`boxes.tiles.Tiling` for a trace, where an image's size is a tensor."""

from typing import Any

import torch
from torch import Tensor

from qd4v_dense.boxes.geometry import nms_by_group
from qd4v_dense.boxes.tiles import OVERLAP, SAME, Tiling

_LARGEST = 1 << 16  # side of an image


def tiles_of(tiling: Tiling, size: Tensor, seen_whole: Tensor) -> Tensor:
    """For a width and height, a row for each tile: its left, top, right and bottom, the width and
    height that it is seen at, and its `Tiling.limits`. An image that is not cut is one tile.
    """
    whole = torch.cat([torch.zeros(2), size.float(), seen_whole.float(), torch.zeros(2)])[None]
    if not tiling.side:
        return whole
    longest = size.max()
    cuts = longest > max(tiling.side, tiling.above)
    rows = [whole[(~cuts)[None]]]
    for level in range(tiling.coarsest((_LARGEST, _LARGEST)) + 1):
        side = tiling.side << level
        xs, ys = (_starts(size[axis], side) for axis in (0, 1))
        starts = torch.stack(torch.broadcast_tensors(xs[None], ys[:, None]), dim=2).reshape(-1, 2)
        sides = size.clamp(max=side).double()
        zoom = tiling.zoom * tiling.side / longest.clamp(max=side).double()
        same = torch.cat(
            [(zoom * sides).float().round().clamp(min=1), torch.tensor(tiling.limits(level))]
        )
        own = torch.cat([starts, starts + sides.float(), same.expand(starts.shape[0], -1)], dim=1)
        rows.append(own[(cuts & (longest > side // 2)).expand(own.shape[0])])
    return torch.cat(rows)


def _starts(length: Any, side: int) -> Tensor:
    spare = (length - side).clamp(min=0)
    steps = (spare.float() / ((1 - OVERLAP) * side)).ceil().long()
    return (
        (torch.arange(steps + 1) * (spare.double() / steps.clamp(min=1).double())).float().round()
    )


def whole_in(tile: Tensor, boxes: Tensor, size: Tensor) -> Tensor:
    """Which of the boxes, in the image's pixels, this tile answers for."""
    seams = tile[:4] != torch.cat([torch.zeros(2), size.float()])
    cut = (((boxes - tile[:4]).abs() < tile[6]) & seams).any(dim=1)
    return ~cut & ((boxes[:, 2:] - boxes[:, :2]).max(dim=1).values >= tile[7])


def merged(rows: Tensor, tiles: Tensor) -> Tensor:
    """Rows begin with a box, a score and a class. Of two tiles' boxes of one object, one stays."""
    alone = torch.ones_like(tiles[:, 0]).sum() < 2
    groups = torch.where(alone, torch.arange(rows.shape[0]).float(), rows[:, 5])
    return rows[nms_by_group(rows[:, :4], rows[:, 4], groups, SAME)]
