"""Which of an image's pixels are offered to the sample that the non-linear heads learn from."""

import torch
from torch import Tensor
from torch.nn import functional as F

_NEAR = 3  # pixels from another class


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
