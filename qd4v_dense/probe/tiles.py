"""Segments an image of any size in bounded memory, and slides windows as mmsegmentation does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from qd4v_dense.probe.grids import resize_part
from qd4v_pretrain.core.progress import progress

MARGIN = 128
STEP = 32  # tiles start on the coarsest map's grid, so that each sees what the whole image would
# A Cityscapes frame, and ADE20k's widest image with its 150 classes, are within both limits.
_MOST_PIXELS = 2_200_000
_MOST_VALUES = 160_000_000
_TILE_VALUES = 60_000_000
_BAND_VALUES = 4_000_000

Window = tuple[slice, slice]


def is_large(size: Sequence[int], mask_size: Sequence[int], num_classes: int) -> bool:
    """`size` is what the network sees, and `mask_size` the image's own."""
    pixels = size[0] * size[1]
    values = num_classes * max(pixels, mask_size[0] * mask_size[1])
    return pixels > _MOST_PIXELS or values > _MOST_VALUES


def tile_side(num_classes: int) -> int:
    return min(1280, max(4 * MARGIN, int((_TILE_VALUES / num_classes) ** 0.5) // STEP * STEP))


def most_likely(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Of (classes, H, W), each pixel's class as a byte, and the probability of that class. It
    works in the memory of `logits`.
    """
    best, mask = logits.max(dim=0)
    return mask.byte(), logits.sub_(best).exp_().sum(dim=0).reciprocal_()


def masks_by_tile(
    segment: Callable[[Window], Iterable[Tensor]],
    size: Sequence[int],
    mask_size: Sequence[int],
    side: int,
) -> tuple[Tensor, Tensor]:
    """(n, *mask_size), from the n logits (classes, h, w) that `segment` gives for each tile, and
    the last mask's confidence.

    Only a tile's core is kept: `MARGIN` pixels on each inner side are there as context.
    """
    masks, confidence = list[Tensor](), torch.empty(tuple(mask_size))
    tiles = list(product(*(_spans(*sides, side) for sides in zip(size, mask_size, strict=True))))
    for (ys, rows), (xs, columns) in progress(tiles, "Tiles") if len(tiles) > 1 else tiles:
        for index, logits in enumerate(segment((ys, xs))):
            if index == len(masks):
                masks.append(logits.new_empty(tuple(mask_size), dtype=torch.uint8))
            height = max(1, _BAND_VALUES // (len(logits) * max(1, len(columns))))
            for start in range(0, len(rows), height):
                band = rows[start : start + height]
                part = resize_part(logits, (ys.start, xs.start), size, mask_size, (band, columns))
                where = (slice(band.start, band.stop), slice(columns.start, columns.stop))
                masks[index][where], confidence[where] = most_likely(part)
    return torch.stack(masks), confidence


def _spans(length: int, mask_length: int, side: int) -> Iterator[tuple[slice, range]]:
    """Along one axis: each tile, and the mask's pixels whose centres lie in its core."""

    def in_mask(position: int) -> int:
        return (2 * position * mask_length + length - 1) // (2 * length)

    done = 0
    while done < length:
        start = max(0, done - MARGIN)
        stop = min(length, start + side)
        core = length if stop == length else stop - MARGIN
        yield slice(start, stop), range(in_mask(done), in_mask(core))
        done = core


def sliding_windows(
    size: Sequence[int], crop: Sequence[int], stride: Sequence[int]
) -> Iterator[Window]:
    """The last window of a row or column is moved back to end at the image's edge."""

    def along(length: int, side: int, step: int) -> list[slice]:
        last = max(0, length - side)
        return [slice(x, min(length, x + side)) for x in (*range(0, last, step), last)]

    return product(along(size[0], crop[0], stride[0]), along(size[1], crop[1], stride[1]))
