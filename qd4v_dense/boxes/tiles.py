"""Cuts a large image into overlapping tiles at several scales, and merges what is found in them.

Each level's tiles are twice as large as the last one's, and are shrunk to the same size, until one
holds the whole image. An object that a seam cuts is whole in a neighbouring tile, or in one of a
coarser level. So only whole detections are kept, and their masks and keypoints need no stitching.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import batched_nms

from qd4v_core.data.decoding.frames import Size
from qd4v_dense.data.boxes.detections import Detections

OVERLAP = 0.25  # of a tile's side, at least
_EDGE = 0.02  # of a tile's side: a box that ends this near a seam may go on beyond it
SAME = 0.65  # the IoU above which two tiles' boxes are one object


class Tile(NamedTuple):
    """`box` is left, top, right and bottom, and it is enlarged `zoom` times for the detector."""

    box: tuple[int, int, int, int]
    zoom: float
    level: int

    @property
    def seen_at(self) -> Size:
        left, top, right, bottom = self.box
        return max(1, round(self.zoom * (right - left))), max(1, round(self.zoom * (bottom - top)))


class Tiling(NamedTuple):
    """An image with a side longer than `above` is cut. At the finest level a tile is `side` of its
    pixels, and is enlarged `zoom` times. With no `side`, nothing is cut. An image that is not cut
    is enlarged by a factor between the two `zooms`, if there are any.
    """

    side: int = 0
    zoom: float = 1.0
    above: int = 0
    zooms: Sequence[float] = ()

    def at_learnt_scale(self, size: Size, resized: Size) -> Size:
        """For an image that is not cut, the nearest to `resized` that the `zooms` allow."""
        if not self.zooms:
            return resized
        lowest, highest = (np.multiply(size, zoom) + 0.5 for zoom in self.zooms)
        width, height = np.clip(resized, lowest.astype(int), highest.astype(int)).tolist()
        return max(1, width), max(1, height)

    def cuts(self, size: Size) -> bool:
        return self.side > 0 and max(size) > max(self.side, self.above)

    def coarsest(self, size: Size) -> int:
        return max(0, math.ceil(math.log2(max(size) / self.side)))

    def zoom_at(self, level: int, size: Size) -> float:
        return self.zoom * self.side / min(self.side << level, max(size))

    def level_for(self, extent: float, size: Size) -> int:
        """The finest at which an object with this longer side is sure to be whole in a tile."""
        needed = math.ceil(math.log2(max(1, extent / (OVERLAP * self.side))))
        return min(needed, self.coarsest(size))

    def tiles(self, size: Size) -> list[Tile]:
        found = []
        for level in range(self.coarsest(size) + 1):
            columns, rows = (_spans(length, self.side << level) for length in size)
            for (top, bottom), (left, right) in product(rows, columns):
                found.append(Tile((left, top, right, bottom), self.zoom_at(level, size), level))
        return found

    def merge(self, found: Sequence[Detections], tiles: Sequence[Tile], size: Size) -> Detections:
        """From each tile's own pixels to the image's."""
        pairs = zip(found, tiles, strict=True)
        whole = Detections.join([self._whole(own, tile, size) for own, tile in pairs])
        return whole.select(batched_nms(whole.boxes, whole.scores, whole.classes, SAME))

    def limits(self, level: int) -> tuple[float, float]:
        """How near a seam a box may end, and how long it must be. A shorter one was whole at the
        level before, and was seen there in more detail.
        """
        side = self.side << level
        return _EDGE * side, (OVERLAP - 2 * _EDGE) * side / 2 * 0.8 if level else 0

    def _whole(self, found: Detections, tile: Tile, size: Size) -> Detections:
        found, (edge, least) = found.moved(*tile.box[:2]), self.limits(tile.level)
        edges = torch.tensor(tile.box)
        seams = edges != torch.tensor([0, 0, *size])
        cut = (((found.boxes - edges).abs() < edge) & seams).any(dim=1)
        return found.select(~cut & ((found.boxes[:, 2:] - found.boxes[:, :2]).amax(dim=1) >= least))


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    if length <= side:
        return [(0, length)]
    count = math.ceil((length - side) / ((1 - OVERLAP) * side)) + 1
    return [
        (x, x + side) for x in np.linspace(0, length - side, count).round().astype(int).tolist()
    ]
