"""Crops of an image's maps and labels for decoders to learn from, each a row of a `Sample`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.conv_head import ConvHead, cell_side, read_cells
from qd4v_dense.pixels.fusion import Levels, Pyramids
from qd4v_dense.pixels.grids import resize
from qd4v_dense.pixels.offers import Offer, draw_pixels
from qd4v_dense.pixels.samples import STORAGE

SIDE = 64  # in locations of the logits' grid
_MOST_OVERLAP = 12  # more crops on one pixel than this would only repeat each other


class _Part(NamedTuple):
    """A map's columns, and where among the pyramids it is found."""

    columns: slice
    tier: int
    branch: int
    stage: int


class Crops:
    """A row has each map that a decoder reads, on its tier's cells, then the image and the labels.

    `decoders` are by their branches, and have one stride. A map that they share comes once.
    """

    def __init__(self, decoders: Mapping[int, Any], levels: Levels) -> None:
        self._first: ConvHead = next(iter(decoders.values())).layers
        self._read_by: dict[int, list[_Part]] = {branch: [] for branch in decoders}
        parts: dict[str, _Part] = {}
        start = 0
        for branch, decoder in decoders.items():
            for stage, tier in zip(decoder.in_index, decoder.layers.tier_of, strict=False):
                level = levels[branch][stage]
                if level.name not in parts:
                    end = start + level.channels * (SIDE // cell_side(tier)) ** 2
                    parts[level.name] = _Part(slice(start, end), tier, branch, stage)
                    start = end
                self._read_by[branch].append(parts[level.name])
        self._parts = list(parts.values())
        self._image = slice(start, start + 3 * SIDE**2)
        self.width = self._image.stop + SIDE**2

    def offer(
        self, pyramids: Pyramids, mask: Tensor, wanted: int, generator: torch.Generator
    ) -> Offer:
        """About `wanted` crops, each around a pixel that was drawn as for a pixel head."""
        classes, grid = self._first.coarse.out_channels, self._first.grid_of(mask.shape)
        wanted = min(wanted, math.ceil(_MOST_OVERLAP * max(1, math.prod(grid) / SIDE**2)))
        centres, counts = draw_pixels(mask, classes, wanted, generator)
        while not len(centres) and (mask < classes).any():  # this may be the only image
            centres, counts = draw_pixels(mask, classes, wanted, generator)
        chances = torch.rand(len(centres), 4, generator=generator).to(mask.device)
        centres = centres.to(mask.device)
        places = (centres // mask.shape[1], centres % mask.shape[1])
        step = cell_side(max(part.tier for part in self._parts))
        corners = [
            _starts(place * side / pixels, chances[:, axis], side, step)
            for axis, (place, side, pixels) in enumerate(zip(places, grid, mask.shape, strict=True))
        ]

        def read(chosen: Tensor) -> list[Tensor]:
            top, left = (x[chosen] for x in corners)
            blocks = [
                _cut_map(pyramids[part.branch][part.stage], top, left, part.tier, grid)
                for part in self._parts
            ]
            image = resize(pyramids[self._parts[0].branch][-1], grid)
            blocks.append(_cut_image(image[0], top, left))
            blocks.append(_cut_labels(mask, top, left, grid, chances[chosen, 2:]))
            return [x.to(STORAGE).flatten(1) for x in blocks]

        return counts, read

    def maps(self, rows: Tensor, branch: int) -> list[Tensor]:
        """Views (n, C, side, side) of what this branch's decoder reads, but for the image."""
        return [
            _unflattened(rows[:, part.columns], SIDE // cell_side(part.tier))
            for part in self._read_by[branch]
        ]

    def image(self, rows: Tensor) -> Tensor:
        return _unflattened(rows[:, self._image], SIDE).float()

    def labels(self, rows: Tensor) -> Tensor:
        return rows[:, self._image.stop :].unflatten(1, (SIDE, SIDE)).long()


def _unflattened(columns: Tensor, side: int) -> Tensor:
    return columns.unflatten(1, (side, side, -1)).movedim(3, 1)


def _starts(places: Tensor, chances: Tensor, length: int, step: int) -> Tensor:
    """Along one axis. A crop starts on a cell of every tier, as the whole image does, and has its
    pixel somewhere in its middle half unless that is near the image's edge.
    """
    starts = ((places - SIDE * (0.25 + chances / 2)) / step).round().long()
    return step * starts.clamp(0, max(0, math.ceil((length - SIDE) / step)))


def _span(starts: Tensor, count: int = SIDE) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


def _cut_map(level: Tensor, top: Tensor, left: Tensor, tier: int, grid: Sequence[int]) -> Tensor:
    side = SIDE // cell_side(tier)
    ys, xs = (_span(x // cell_side(tier), side) for x in (top, left))
    found = read_cells(level, ys.view(-1, 1), xs.repeat_interleave(side, dim=0), tier, grid)
    return found[0].to(STORAGE).movedim(0, 2).unflatten(0, (len(top), side))


def _cut_image(image: Tensor, top: Tensor, left: Tensor) -> Tensor:
    ys = _span(top).clamp(max=image.shape[1] - 1)
    xs = _span(left).clamp(max=image.shape[2] - 1)
    return image.movedim(0, 2)[ys[:, :, None], xs[:, None]]


def _cut_labels(
    mask: Tensor, top: Tensor, left: Tensor, grid: Sequence[int], within: Tensor
) -> Tensor:
    """A location has the label of one of its pixels, which `within` (n, 2) picks for each crop."""
    axes = zip((top, left), 0.01 + 0.98 * within.T, mask.shape, grid, strict=True)
    ys, xs = (
        ((_span(start) + own[:, None]) * (pixels / side)).long().clamp(max=pixels)
        for start, own, pixels, side in axes
    )
    return F.pad(mask, (0, 1, 0, 1), value=IGNORE)[ys[:, :, None], xs[:, None]]
