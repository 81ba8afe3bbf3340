"""The non-linear head: one hidden layer over coarse maps, fine maps and a patch of the image."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_dense.pixels.grids import resize, taps
from qd4v_dense.pixels.heads import LinearHead

PATCH = 11
PATCH_COLUMNS = 3 * PATCH**2 + 3
_BAND_VALUES = 500_000


class DetailHead(nn.Module):
    """``classify(relu(sum of the levels' projections + a convolution of the image))``.

    A projection commutes with upsampling, so each level is projected at its own stride. If the last
    of `channels` is 3, that map is the image, and logits are on a grid `stride` times as coarse.
    Otherwise they are on the finest map's.
    """

    def __init__(self, channels: Sequence[int], num_classes: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride, has_image = stride, channels[-1] == 3
        self.project = LinearHead(channels[: len(channels) - has_image], width)
        self.patch = nn.Conv2d(3, width, PATCH, bias=False) if has_image else None
        self.classify = nn.Conv2d(width, num_classes, 1)

    def forward(self, maps: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """`dtype` is that of the hidden layer in a prediction."""
        if self.patch is None:
            image, grid = None, list(max(maps, key=lambda x: x.shape[2:].numel()).shape[2:])
        else:
            image, grid = on_grid(maps[-1], self.stride)
        projected: list[Tensor] = []
        # A ViT's levels are of one width and one size, so they are added before they are enlarged.
        pairs = zip(self.project.channels, self.project.levels, maps, strict=False)
        for _, alike in groupby(pairs, key=lambda entry: entry[0]):
            first, *rest = (level.classify(level.norm(x)) for _, level, x in alike)
            for other in rest:
                if other.shape == first.shape:
                    first = first + resize(other, first.shape[2:])
                else:
                    projected.append(other)
            projected.append(first)
        projected[-1] = projected[-1] + self.project.bias[:, None, None]
        if torch.is_grad_enabled() or torch.jit.is_tracing():
            hidden = reduce(torch.add, (resize(x, grid) for x in projected))
            hidden = hidden if self.patch is None else hidden + self.patch(image)
            return self.classify(hidden.relu()).contiguous()
        each = (None if image is None else image[i].to(dtype) for i in range(len(maps[0])))
        own = ([x[i].to(dtype) for x in projected] for i in range(len(maps[0])))
        return torch.stack([self._by_bands(*pair, grid) for pair in zip(own, each, strict=True)])

    def _by_bands(self, maps: Sequence[Tensor], image: Tensor | None, grid: list[int]) -> Tensor:
        """The hidden layer of a megapixel would take half a gigabyte, so a few rows are made at a
        time: each is a weighted sum of two rows of every map, once those have the grid's width.
        """
        (height, width), channels, like = grid, len(maps[0]), maps[0]
        # With the strides of channels last in every axis, interpolation makes no copy.
        laid_out = (x.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2) for x in maps)
        wide = [resize(x, (x.shape[2], width))[0].permute(1, 2, 0) for x in laid_out]
        starts = accumulate((len(x) for x in wide), initial=0)
        found = [taps(torch.arange(height, device=like.device), len(x), height) for x in wide]
        index = torch.cat([own + start for (own, _), start in zip(found, starts, strict=False)], 1)
        weight = torch.cat([own for _, own in found], dim=1).to(like)
        rows, logits = torch.cat(wide).flatten(1), []
        if image is not None and self.patch is not None:
            patches, kernel = _as_product(image, self.patch.weight)
        last = self.classify.weight.flatten(1).to(like)
        step = max(1, _BAND_VALUES * (1 if like.is_cpu else 100) // (width * channels))
        for band in (slice(top, top + step) for top in range(0, height, step)):
            hidden = F.embedding_bag(index[band], rows, per_sample_weights=weight[band], mode="sum")
            hidden = hidden.view(-1, channels)
            if image is not None:
                hidden.addmm_(patches[band].reshape(len(hidden), -1), kernel)
            logits.append(F.linear(hidden.relu_(), last))
        return (
            (torch.cat(logits).float() + self.classify.get_parameter("bias"))
            .T.contiguous()
            .view(-1, *grid)
        )

    @torch.no_grad()
    def assign(self, first: nn.Linear, last: nn.Linear, mean: Tensor, std: Tensor) -> None:
        """Become these two layers, which read ``(features - mean) / std`` of a location."""
        assert self.patch is not None
        levels, patch = slice(-PATCH_COLUMNS), slice(-PATCH_COLUMNS, None)
        raw = first.weight[:, patch] / std[patch]
        bias = first.bias - raw @ mean[patch]
        self.project.assign(first.weight[:, levels], bias, mean[levels], std[levels])
        contrast, colour = raw[:, :-3].unflatten(1, (3, -1)), raw[:, -3:, None]
        kernel = contrast - contrast.mean(dim=2, keepdim=True) + colour / PATCH**2
        self.patch.weight.copy_(kernel.view_as(self.patch.weight))
        self.classify.weight.copy_(last.weight[:, :, None, None])
        self.classify.get_parameter("bias").copy_(last.bias)

    @torch.no_grad()
    def copy_into(self, first: nn.Linear, last: nn.Linear, mean: Tensor, std: Tensor) -> None:
        """The reverse of `assign`."""
        assert self.patch is not None
        levels, patch = slice(-PATCH_COLUMNS), slice(-PATCH_COLUMNS, None)
        weight, bias = self.project.on_standardised(mean[levels], std[levels])
        kernel = self.patch.weight.flatten(2)
        contrast = kernel - kernel.mean(dim=2, keepdim=True)
        raw = torch.cat([contrast.flatten(1), kernel.sum(dim=2)], dim=1)
        first.weight.copy_(torch.cat([weight, raw * std[patch]], dim=1))
        first.bias.copy_(bias + raw @ mean[patch])
        last.weight.copy_(self.classify.weight.flatten(1))
        last.bias.copy_(self.classify.get_parameter("bias"))


def _as_product(image: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A view (H, W, n) of each location's patch, and the convolution's weights as (n, width).

    The patches of a column overlap in one run of memory, so each is quick to copy. A patch runs
    on into the next row, against zeros, to a length that suits the matrix units.
    """
    kernel = weight.permute(2, 3, 1, 0).flatten(0, 2).to(image)
    kernel = F.pad(kernel, (0, 0, 0, -len(kernel) % 32))
    rows = F.pad(image.permute(1, 2, 0).flatten(1), (0, 0, 0, 1)).unfold(1, 3 * PATCH, 3)
    return rows.transpose(0, 1).flatten(1).unfold(1, len(kernel), 3 * PATCH).transpose(0, 1), kernel


def on_grid(image: Tensor, stride: int) -> tuple[Tensor, list[int]]:
    """The image at the size of the logits' grid, with a border for its patches, and that size."""
    grid = [(side + stride - 1) // stride for side in image.shape[2:]]
    padded = F.pad(resize(image, grid), (PATCH // 2,) * 4, mode="replicate")
    last = (
        padded if torch.jit.is_tracing() else padded.contiguous(memory_format=torch.channels_last)
    )
    return last, grid


def read_patches(padded: Tensor, locations: Tensor) -> Tensor:
    """(n, `PATCH_COLUMNS`): each patch less its mean colour, and then that colour.

    Apart, faint contrast survives being stored in half precision, and is standardised by itself.
    """
    width, steps = padded.shape[2] - PATCH + 1, torch.arange(PATCH, device=locations.device)
    ys, xs = (locations // width)[:, None] + steps, (locations % width)[:, None] + steps
    patches = padded[:, ys[:, :, None], xs[:, None]].transpose(0, 1).flatten(2)
    colour = patches.mean(dim=2, keepdim=True)
    return torch.cat([(patches - colour).flatten(1), colour.flatten(1)], dim=1)
