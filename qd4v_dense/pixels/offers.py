"""What one image offers to a sample: some locations' labels, and a way to read their features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.detail_head import on_grid, read_patches
from qd4v_dense.pixels.grids import count_labels, read_locations
from qd4v_dense.pixels.tiles import Tiling

# Some locations' class counts, and what gives the features of those that are chosen.
Offer = tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]
_NEAR = 3  # pixels from another class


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
    view: Callable[[Tensor, Tensor, Sequence[int]], list[Offer]],
    inputs: Tensor,
    mask: Tensor,
    tiling: Tiling,
    wanted: Sequence[int],
    generator: torch.Generator,
) -> list[Offer]:
    """What `view` offers each sample, of an image, its mask and the rows that each one wants.

    A large image is viewed tile by tile. Only the features of about `wanted` rows are then held,
    with rare classes favoured, so that memory does not grow with the image.
    """
    if not tiling.cuts(mask.shape):
        return view(inputs, mask, wanted)
    taken: list[list[tuple[Tensor, Tensor]]] = [[] for _ in wanted]
    labelled = max(1, int((mask != IGNORE).sum()))
    for window, core in tiling.tiles(mask.shape):
        own = torch.full_like(mask[window], IGNORE)
        pairs = zip(core, window, strict=True)
        own[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)] = mask[core]
        if not (inside := int((own != IGNORE).sum())):
            continue
        shares = [-(-count * inside // labelled) for count in wanted]
        offers = view(inputs[..., window[0], window[1]], own, shares)
        for rows, offer, share in zip(taken, offers, shares, strict=True):
            rows += _take(offer, share, generator, inputs.device)
    return [_as_offer(rows, tiling.num_classes) for rows in taken]


def _take(
    offer: Offer, wanted: int, generator: torch.Generator, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """The counts and the features of about `wanted` rows, unless there are none."""
    offered, read = offer
    worth = offered @ offered.sum(dim=0).clamp(min=1).rsqrt()
    chances = (wanted * worth / worth.sum()).clamp(max=1)
    if len(offered) <= 2 * wanted:
        chances = torch.ones_like(chances)
    chosen = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
    if not len(chosen):
        return []
    features = torch.cat(list(read(chosen.to(device))), dim=1)
    return [(offered[chosen] / chances[chosen, None], features)]


def _as_offer(taken: Sequence[tuple[Tensor, Tensor]], classes: int) -> Offer:
    if not taken:
        return torch.zeros(0, classes), lambda chosen: []
    counts, features = (torch.cat(own) for own in zip(*taken, strict=True))
    return counts, lambda chosen: [features[chosen]]


def draw_pixels(
    mask: Tensor, num_classes: int, wanted: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """About `wanted` flat indices, and counts (n, classes) of the pixels that each stands for.

    A class's pixels near an edge and its others are two strata, and each stratum's part of the
    draw follows the root of its size. So rare classes and thin structures are well represented.
    """
    labels = mask.cpu().clamp(max=num_classes)
    strata = (2 * labels + near_edges(labels)).flatten()
    sizes = torch.bincount(strata, minlength=2 * num_classes + 2).float()
    sizes[2 * num_classes :] = 0
    roots = sizes.sqrt()
    chances = torch.where(sizes > 0, wanted / (roots * roots.sum()), 0).clamp(max=1)
    chance = chances.index_select(0, strata)
    chosen = (torch.rand(len(strata), generator=generator) < chance).nonzero()[:, 0]
    counts = F.one_hot(strata[chosen] // 2, num_classes) / chance[chosen, None]
    return chosen, counts


def near_edges(labels: Tensor) -> Tensor:
    """Whether a pixel differs from one that is `_NEAR` away along a row or a column."""
    near = torch.zeros_like(labels, dtype=torch.bool)
    for own, marks in ((labels, near), (labels.T, near.T)):
        differs = own[_NEAR:] != own[:-_NEAR]
        marks[_NEAR:] |= differs
        marks[:-_NEAR] |= differs
    return near


def locations_of(pixels: Tensor, size: tuple[int, int], grid: list[int]) -> Tensor:
    """From flat indices in a mask of `size` to those of the nearest locations of `grid`."""
    row, column = (
        (2 * index + 1) * coarse // (2 * fine)
        for index, fine, coarse in zip(
            (pixels // size[1], pixels % size[1]), size, grid, strict=True
        )
    )
    return row * grid[1] + column
