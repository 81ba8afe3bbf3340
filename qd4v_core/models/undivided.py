"""Any timm model as one stage, through timm's own ``forward_intermediates``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qd4v_core.errors import InputError
from qd4v_core.models import windows
from qd4v_core.models.shapes import on_shapes
from qd4v_core.shrinking import is_out_of_memory

_LEVELS = 4
_DIVISOR = 32
_OTHER_SIZES = ((96, 160), (352, 288))  # a network that takes these is taken to take any
_OVERLAP = 7  # windows overlap by at least their side over this
_PIXELS_AT_ONCE = 400_000  # of windows, on a CPU


class Intermediates(nn.Module):
    """Images to some of a model's maps, followed by the features that its classifier would read."""

    folds = False

    def __init__(self, model: nn.Module, chosen: Sequence[int] | None, norm: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.chosen = chosen
        self.norm = norm

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        last, maps = self.model.forward_intermediates(images, norm=self.norm)
        if self.chosen is not None:
            maps = [maps[index] for index in self.chosen]
        return (*maps, self.model.forward_head(last, pre_logits=True))


class Windowed(nn.Module):
    """Reads an image in overlapping windows of the network's own `size`, and blends their maps.

    The image's sides are at least the window's, and multiples of `step`, as the windows' corners
    are. Nothing here branches on a size, so an exported model has the same windows.
    """

    heavy = ("network",)

    def __init__(self, network: Intermediates, size: Sequence[int], step: int) -> None:
        super().__init__()
        self.network = network
        self.size = tuple(size)
        self.step = step

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        tracing = torch.jit.is_tracing()
        images = windows.stretched(images, self.size, self.step)
        if not tracing and images.shape[2:] == self.size:
            return self.network(images)
        height, width = self.size
        tops, lefts = (
            self._corners(*x, images) for x in zip(images.shape[2:], self.size, strict=True)
        )
        rows = tops[:, None] + torch.arange(height, device=images.device)
        columns = lefts[:, None] + torch.arange(width, device=images.device)
        cut = images[:, :, rows][:, :, :, :, columns].permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        at_once = max(1, _PIXELS_AT_ONCE // (height * width))
        lots = cut.split(at_once) if cut.is_cpu and not tracing else [cut]
        *maps, pooled = map(torch.cat, zip(*map(self.network, lots), strict=True))

        grid = (-1, rows.shape[0], columns.shape[0])
        found = []
        for own in maps:
            _, channels, down, across = own.shape
            each = own.permute(0, 2, 3, 1).reshape(*grid, down, across, channels)
            starts = (tops * down // height, lefts * across // width)
            size = (images.shape[2] * down // height, images.shape[3] * across // width)
            found.append(windows.blend_at(each, *starts, size).permute(0, 3, 1, 2))
        return (*found, pooled.reshape(*grid, pooled.shape[1]).mean(dim=(1, 2)))

    def _corners(self, length: Any, side: int, like: Tensor) -> Tensor:
        """Of the fewest windows that cover a length, spread evenly."""
        spare = (length - side) // self.step
        longest_move = max(1, (side - side // _OVERLAP) // self.step)
        moves = (spare + longest_move - 1) // longest_move
        numbers = torch.arange(moves + 1, device=like.device)
        return numbers * spare // windows.at_least(moves, 1) * self.step


class Pick(nn.Module):
    """One of the tensors that a stage gave."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.index]


class Undivided(NamedTuple):
    """`network` gives a map for each of `channels`, and then pooled features of this `width`."""

    network: nn.Module
    channels: tuple[int, ...]
    strides: tuple[float, ...]
    width: int
    size_divisor: int
    min_size: int


def undivided(model: Any, size: Sequence[int]) -> Undivided:
    """What the model gives, and at which sizes, is found by running it on shapes alone. `size` is
    the height and width that it was made for.

    A pyramid gives its last four maps, as ``features_only`` does. A network of one stride gives
    the blocks that end each quarter of it, through its final norm, as a ViT does here.
    """
    name = model.pretrained_cfg["architecture"]
    try:
        *maps, _ = _shapes(Intermediates(model.eval(), None, norm=False), size)
        is_plain = len({x.shape[2:] for x in maps[-_LEVELS:]}) == 1
        chosen = list(range(len(maps)))[-_LEVELS:]
        if is_plain and len(maps) > _LEVELS:
            chosen = [len(maps) * part // _LEVELS - 1 for part in range(1, _LEVELS + 1)]
        network = Intermediates(model, chosen, norm=is_plain)
        *maps, pooled = _shapes(network, size)
    except Exception as error:  # timm's models refuse in ways of their own
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"The feature maps of timm's {name} cannot be worked out for an RGB image ({cause}). "
            "Pass another --backbone."
        ) from None
    channels = tuple(x.shape[1] for x in maps)
    strides = tuple(_stride(size[0], x.shape[2]) for x in maps)
    described = (channels, strides, pooled.shape[1])
    # In a network of one stride, attention would grow with the square of the area.
    if not is_plain and all(_takes(network, other) for other in _OTHER_SIZES):
        least = _DIVISOR if _takes(network, (_DIVISOR, _DIVISOR)) else min(_OTHER_SIZES[0])
        return Undivided(network, *described, _DIVISOR, least)
    coarsest = round(strides[-1])
    step = next(x for x in range(coarsest, 0, -1) if size[0] % x == size[1] % x == 0)
    return Undivided(Windowed(network, size, step), *described, step, _DIVISOR)


@torch.no_grad()
def _shapes(network: nn.Module, size: Sequence[int]) -> tuple[Tensor, ...]:
    return on_shapes(network, torch.empty(2, 3, *size, device="meta"))


def _takes(network: nn.Module, size: Sequence[int]) -> bool:
    try:
        _shapes(network, size)
    except (AssertionError, RuntimeError, ValueError, IndexError):
        return False
    return True


def _stride(side: int, cells: int) -> float:
    """Whole numbers are kept exact. Convolutions without padding give rough ones."""
    return side // cells if side % cells == 0 else round(side / cells, 2)
