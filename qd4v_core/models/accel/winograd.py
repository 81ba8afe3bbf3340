"""3x3 convolutions on small, deep maps in a third of the multiplications, for the CPU.

Winograd's F(4x4, 3x3) turns each 6x6 tile of the input into 36 independent matrix products over
the channels. The CPU's own kernels do not use it, and members are mostly such convolutions. The
backward pass has the same saving.
"""

from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

M = TypeVar("M", bound=nn.Module)

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round better than 0, ±1, ±2


@cache
def bases() -> tuple[Tensor, Tensor, Tensor]:
    """For inputs (6, 6), weights (6, 3) and outputs (4, 6): polynomials evaluated at the points."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    return torch.linalg.inv(evaluation(6)).T, evaluation(3), evaluation(4).T


@cache
def _matrices(height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """(36 x tiles, pixels), (36, 9) and (pixels, 36 x tiles). Tiling and padding are inside."""
    into, weights, back = bases()

    def along(side: int) -> tuple[Tensor, Tensor]:
        tiles = -(-side // 4)
        reads, writes = into.new_zeros(6, tiles, 4 * tiles + 2), into.new_zeros(4 * tiles, 6, tiles)
        for tile in range(tiles):
            reads[:, tile, 4 * tile : 4 * tile + 6] = into
            writes[4 * tile : 4 * tile + 4, :, tile] = back
        return reads[..., 1 : side + 1], writes[:side]

    (read_y, write_y), (read_x, write_x) = along(height), along(width)
    reads = torch.einsum("asy,btx->abstyx", read_y, read_x).reshape(-1, height * width)
    writes = torch.einsum("yas,xbt->yxabst", write_y, write_x).reshape(height * width, -1)
    return reads.float(), torch.kron(weights, weights).float(), writes.float()


class _Products(torch.autograd.Function):
    """Tiles (36, n, I) and taps (9, O, I) to (36, n, O).

    The 36 kernels are four times the weights, so they are made six at a time, in the cache, and
    made again for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, taps: Tensor, spread: Tensor) -> Tensor:
        ctx.save_for_backward(tiles, taps, spread)
        products = tiles.new_empty(*tiles.shape[:2], taps.shape[1])
        for rows, part, out in zip(*(x.split(6) for x in (spread, tiles, products)), strict=True):
            torch.bmm(part, torch.tensordot(rows, taps, 1).mT, out=out)
        return products

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        tiles, taps, spread = ctx.saved_tensors
        by_tiles, by_taps = torch.empty_like(tiles), torch.zeros_like(taps)
        groups = (x.split(6) for x in (spread, tiles, grad_output, by_tiles))
        for rows, part, part_grad, out in zip(*groups, strict=True):
            torch.bmm(part_grad, torch.tensordot(rows, taps, 1), out=out)
            if ctx.needs_input_grad[1]:
                by_taps.view(9, -1).addmm_(rows.T, torch.bmm(part_grad.mT, part).flatten(1))
        return by_tiles, by_taps, None


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    """``conv2d(x, weight, padding=1)``, channels last."""
    batch, channels, height, width = x.shape
    reads, spread, writes = _matrices(height, width)
    tiles = reads @ x.permute(2, 3, 0, 1).reshape(height * width, -1)
    taps = weight.permute(2, 3, 0, 1).flatten(0, 1).contiguous()
    products = _Products.apply(tiles.view(36, -1, channels), taps, spread)
    result = (writes @ products.view(len(reads), -1)).view(height, width, batch, -1)
    return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class WinogradConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        tiles = -(-height // 4) * -(-width // 4)
        pays = (
            height * width >= 10 * tiles and batch * tiles >= 48 and 2 * height * width <= channels
        )
        if not pays or x.dtype != torch.float32:
            return F.conv2d(x, self.weight, self.bias, padding=1)
        result = winograd_conv(x, self.weight)
        return result if self.bias is None else result + self.bias.view(-1, 1, 1)


def use_winograd(module: M) -> M:
    """In place. The convolutions keep their parameters, and the state dict its names."""
    for parent in list(module.modules()):
        for name, conv in list(parent.named_children()):
            if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros":
                continue
            geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
            if geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.in_channels >= 256:
                fast = WinogradConv(conv.in_channels, conv.out_channels, 3, 1, 1, device="meta")
                fast.weight, fast.bias = conv.weight, conv.bias
                setattr(parent, name, fast)
    return module
