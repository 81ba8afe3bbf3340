"""Segments an image of any size in bounded memory, and slides windows as mmsegmentation does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from qd4v_core.errors import require
from qd4v_core.models.windows import at_least
from qd4v_core.progress import progress
from qd4v_core.settings import checked
from qd4v_dense.pixels.grids import resize_part
from qd4v_dense.pixels.probabilities import Calibrator, confidence_of

MARGIN = 128
STEP = 32  # tiles start on the coarsest map's grid, so that each sees what the whole image would
_SIDE = 1280
# A Cityscapes frame, and ADE20k's widest image with its 150 classes, are within both limits.
_MOST_PIXELS = 2_200_000
_MOST_VALUES = 160_000_000
_TILE_VALUES = 60_000_000
_BAND_VALUES = 4_000_000

Window = tuple[slice, slice]


class Windows(NamedTuple):
    """Sliding windows, each a height and a width in pixels."""

    crop_size: tuple[int, int]
    stride: tuple[int, int]

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "Windows | None":
        """From a config's ``model.test_cfg``."""
        from pydantic import PositiveInt

        mode = checked(
            "model.test_cfg.mode", section.get("mode", "whole"), Literal["whole", "slide"]
        )
        if mode == "whole":
            return None
        why = ": it is a height and a width, in pixels"
        crop_size, stride = (
            checked(f"model.test_cfg.{key}", section.get(key), tuple[PositiveInt, PositiveInt], why)
            for key in cls._fields
        )
        covers = all(step <= side for step, side in zip(stride, crop_size, strict=True))
        require(covers, "model.test_cfg.stride", stride, "no larger than crop_size")
        return cls(crop_size, stride)


@dataclass(frozen=True)
class Tiling:
    """When an image is cut, and how. `zoom` is the most that a member enlarges its input, so that
    a tile costs every model about the same. With a `forced` side, every image is cut.

    In a trace a size is a tensor, so `cuts` and `layout` never branch on one.
    """

    num_classes: int
    zoom: float = 1
    forced: int | None = None

    @property
    def margin(self) -> int:
        """This many pixels on each inner side of a tile are there only as context."""
        return STEP * max(1, round(MARGIN / self.zoom / STEP))

    @property
    def side(self) -> int:
        most = min(_SIDE / self.zoom, (_TILE_VALUES / self.num_classes) ** 0.5)
        return self.forced or max(4 * self.margin, int(most) // STEP * STEP)

    def cuts(self, size: Sequence[Any], mask_size: Sequence[int] = (0, 0)) -> Any:
        """`size` is what the network is given, and `mask_size` the image's own."""
        most_values = _MOST_VALUES // self.num_classes
        most = 0 if self.forced else min(int(_MOST_PIXELS / self.zoom**2), most_values)
        return mask_size[0] * mask_size[1] > most_values or size[0] * size[1] > most

    def layout(self, length: Any) -> tuple[Any, Any]:
        """Along one axis: the fewest tiles that cover it, and the step from one to the next.

        A tile is a step and two margins long, and the last is moved back to end at the edge.
        """
        inner, longest = at_least(length - 2 * self.margin, 1), self.side - 2 * self.margin
        count = (inner + longest - 1) // longest
        return count, (inner + count * STEP - 1) // (count * STEP) * STEP

    def tiles(self, size: Sequence[int]) -> list[tuple[Window, Window]]:
        """Each tile, and its core. The cores cover the image once."""
        rows, columns = map(self._spans, size)
        return [((y[0], x[0]), (y[1], x[1])) for y, x in product(rows, columns)]

    def _spans(self, length: int) -> Iterator[tuple[slice, slice]]:
        count, step = self.layout(length)
        side = min(length, step + 2 * self.margin)
        seams = [0, *(number * step + self.margin for number in range(1, count)), length]
        for number in range(count):
            start = min(number * step, length - side)
            yield slice(start, start + side), slice(seams[number], seams[number + 1])


class Segmented(NamedTuple):
    """`masks` is (n, H, W). The others are of the last mask: (H, W), and (classes, H, W)."""

    masks: Tensor
    confidence: Tensor
    probabilities: Tensor | None


def masks_by_tile(
    segment: Callable[[Window], Iterable[Tensor]],
    size: Sequence[int],
    mask_size: Sequence[int],
    tiling: Tiling,
    calibrator: Calibrator | None = None,
    keep_probabilities: bool = False,
) -> Segmented:
    """From the n logits (classes, h, w) that `segment` gives for each tile of an input of `size`.

    The confidence and the probabilities are computed only with a `calibrator`.
    """
    masks: list[Tensor] = []
    confidence = torch.empty(tuple(mask_size))
    kept = torch.empty(tiling.num_classes, *mask_size) if keep_probabilities else None
    tiles = tiling.tiles(size)
    for window, core in progress(tiles, "Tiles") if len(tiles) > 1 else tiles:
        rows, columns = map(_in_mask, core, size, mask_size)
        origin = (window[0].start, window[1].start)
        height = max(1, _BAND_VALUES // (tiling.num_classes * max(1, len(columns))))
        for index, logits in enumerate(segment(window)):
            if index == len(masks):
                masks.append(logits.new_empty(tuple(mask_size), dtype=torch.uint8))
            for start in range(0, len(rows), height):
                band = rows[start : start + height]
                part = resize_part(logits, origin, size, mask_size, (band, columns))
                ys, xs = slice(band.start, band.stop), slice(columns.start, columns.stop)
                if calibrator is None:
                    masks[index][ys, xs] = part.max(dim=0).indices
                    continue
                mask, probabilities = calibrator.classify(part)
                masks[index][ys, xs] = mask
                confidence[ys, xs] = confidence_of(mask, probabilities)
                if kept is not None:
                    kept[:, ys, xs] = probabilities
    return Segmented(torch.stack(masks), confidence, kept)


def _in_mask(core: slice, length: int, mask_length: int) -> range:
    """Along one axis, the mask's pixels whose centres lie in a tile's core."""
    ends = ((2 * x * mask_length + length - 1) // (2 * length) for x in (core.start, core.stop))
    return range(*ends)


def sliding_windows(
    size: Sequence[int], crop: Sequence[int], stride: Sequence[int]
) -> Iterator[Window]:
    """The last window of a row or column is moved back to end at the image's edge."""

    def along(length: int, side: int, step: int) -> list[slice]:
        last = max(0, length - side)
        return [slice(x, min(length, x + side)) for x in (*range(0, last, step), last)]

    return product(along(size[0], crop[0], stride[0]), along(size[1], crop[1], stride[1]))
