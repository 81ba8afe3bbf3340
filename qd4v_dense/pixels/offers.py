"""What one image offers to a sample: some locations' labels, and a way to read their features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.detail_head import on_grid, read_patches
from qd4v_dense.pixels.grids import count_labels, read_locations
from qd4v_dense.pixels.pixels import locations_of
from qd4v_dense.pixels.tiles import Tiling

# Some locations' class counts, and what gives the features of those that are chosen.
Offer = tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]


def whole_grid(maps: Sequence[Tensor], grid: tuple[int, int], mask: Tensor, classes: int) -> Offer:
    """Every location of `grid`, with the maps (1, C, h, w) interpolated there."""

    def read(chosen: Tensor) -> list[Tensor]:
        return [read_locations(level[0], chosen, grid) for level in maps]

    return count_labels(mask, grid, classes).cpu(), read


def some_pixels(
    maps: Sequence[Tensor], stride: int, mask: Tensor, drawn: tuple[Tensor, Tensor]
) -> Offer:
    """The pixels that were `drawn`, as a `DetailHead` sees them. The image is among `maps`."""
    image, grid = on_grid(next(x for x in maps if x.shape[1] == 3), stride)
    locations = locations_of(drawn[0], (len(mask), mask.shape[1]), grid).to(image.device)

    def read(chosen: Tensor) -> list[Tensor]:
        own = locations[chosen]
        return [
            read_patches(image[0], own) if x.shape[1] == 3 else read_locations(x[0], own, grid)
            for x in maps
        ]

    return drawn[1], read


def by_tile(
    view: Callable[[Tensor, Tensor, int], Offer],
    inputs: Tensor,
    mask: Tensor,
    tiling: Tiling,
    wanted: int,
    generator: torch.Generator,
) -> Offer:
    """What `view` offers of an image, its mask and the number of locations that are wanted.

    A large image is viewed tile by tile. Only the features of about `wanted` locations are then
    held, with rare classes favoured, so that memory does not grow with the image.
    """
    if not tiling.cuts(mask.shape):
        return view(inputs, mask, wanted)
    counts, features = [], []
    labelled = max(1, int((mask != IGNORE).sum()))
    for window, core in tiling.tiles(mask.shape):
        own = torch.full_like(mask[window], IGNORE)
        pairs = zip(core, window, strict=True)
        own[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)] = mask[core]
        share = -(-wanted * int((own != IGNORE).sum()) // labelled)
        if not share:
            continue
        offered, read = view(inputs[..., window[0], window[1]], own, share)
        worth = offered @ offered.sum(dim=0).clamp(min=1).rsqrt()
        chances = (share * worth / worth.sum()).clamp(max=1)
        if len(offered) <= 2 * share:
            chances = torch.ones_like(chances)
        chosen = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
        counts.append(offered[chosen] / chances[chosen, None])
        features.append(torch.cat(list(read(chosen.to(inputs.device))), dim=1))
    if not counts:
        return torch.zeros(0, tiling.num_classes), lambda chosen: []
    kept = torch.cat(features)
    return torch.cat(counts), lambda chosen: [kept[chosen]]


def both(first: Offer, second: Offer) -> Offer:
    """Two views of one image, each of which stands for half of it."""

    def read(chosen: Tensor) -> list[Tensor]:
        later = chosen >= len(first[0])
        pairs = zip(first[1](chosen[~later]), second[1](chosen[later] - len(first[0])), strict=True)
        return [torch.cat(pair) for pair in pairs]

    return torch.cat([first[0], second[0]]) / 2, read
