"""Masks of single objects, as COCO, CVAT and Label Studio each pack them into run lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from qd4v_core.data import limits
from qd4v_core.data.decoding.frames import Size


class Bitmap(NamedTuple):
    """A patch of an image. Its `counts` run along the rows, and begin outside the object."""

    left: int
    top: int
    width: int
    height: int
    counts: Sequence[int]

    @classmethod
    def of(cls, inside: np.ndarray, left: int = 0, top: int = 0) -> Bitmap:
        """Cut down to what is `inside`, (H, W), whose first pixel is at `left` and `top`."""
        rows, columns = (np.flatnonzero(inside.any(axis=axis)).tolist() for axis in (1, 0))
        if not rows:
            return cls(left, top, 0, 0, [])
        patch = inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        edges = np.flatnonzero(np.diff(patch.ravel(), prepend=False))
        counts = np.diff([0, *edges, patch.size]).tolist()
        return cls(left + columns[0], top + rows[0], patch.shape[1], patch.shape[0], counts)

    @property
    def corners(self) -> tuple[float, ...]:
        return self.left, self.top, self.left + self.width, self.top + self.height

    @property
    def area(self) -> int:
        return sum(self.counts[1::2])

    def patch(self) -> np.ndarray:
        return _expand(self.counts, (self.width, self.height)).reshape(self.height, self.width)

    @classmethod
    def union(cls, each: Sequence[Bitmap]) -> Bitmap:
        if not (each := [x for x in each if x.width]):
            return EMPTY
        corners = np.array([x.corners for x in each])
        left, top = corners[:, :2].min(axis=0).tolist()
        size = (corners[:, 2].max() - left, corners[:, 3].max() - top)
        parts = (x._replace(left=x.left - left, top=x.top - top).on(size) for x in each)
        return cls.of(reduce(np.logical_or, parts), left, top)

    def within(self, size: Size) -> Bitmap:
        """What passes the image's edge is cut off."""
        left, top = max(0, self.left), max(0, self.top)
        patch = self.patch()[top - self.top :, left - self.left :]
        return Bitmap.of(patch[: max(0, size[1] - top), : max(0, size[0] - left)], left, top)

    def on(self, size: Size) -> np.ndarray:
        """(H, W)."""
        whole = np.zeros(size[::-1], bool)
        own = self.within(size)
        whole[own.top : own.top + own.height, own.left : own.left + own.width] = own.patch()
        return whole


EMPTY = Bitmap(0, 0, 0, 0, ())


def coco_bitmap(encoded: Mapping[str, Any], size: Size) -> Bitmap:
    """pycocotools' own decoder trusts the lengths, and reads memory that it should not. This one
    expands only the columns that the object is in.
    """
    counts = encoded["counts"]
    if isinstance(counts, str | bytes):
        counts = _unpacked(counts.encode() if isinstance(counts, str) else counts)
    if list(encoded["size"]) != [*size[::-1]]:
        raise ValueError("its run lengths do not add up to the image")
    _require_whole(counts, size)
    height = size[1]
    runs = list(counts[: len(counts) // 2 * 2])  # up to the last one inside
    if not runs or not height:
        return EMPTY
    left, runs[0] = divmod(runs[0], height)
    runs.append(-sum(runs) % height)
    columns = sum(runs) // height
    return Bitmap.of(_expand(runs, (columns, height)).reshape(columns, height).T, left)


def to_coco(bitmap: Bitmap, size: Size) -> dict[str, Any]:
    """Compressed, and without painting the whole image, which `bitmap` must lie in."""
    width, height = size
    padded = np.pad(bitmap.patch().T, ((0, 0), (1, 1)))
    columns, rows = np.nonzero(padded[:, 1:] != padded[:, :-1])
    edges = (columns + bitmap.left) * height + rows + bitmap.top
    # A run that goes on from the bottom of one column to the top of the next has no edge there.
    edges, times = np.unique(edges, return_counts=True)
    edges = edges[(times == 1) & (edges < width * height)]
    runs: Any = {"size": [height, width], "counts": np.diff([0, *edges, width * height]).tolist()}
    packed: Any = coco_masks.frPyObjects(runs, height, width)
    return {"size": [height, width], "counts": packed["counts"].decode()}


def rings_to_coco(rings: Sequence[np.ndarray], size: Size) -> Any:
    """The run lengths that COCO's tools paint for polygons, each (n, 2)."""
    flat = [ring.ravel().tolist() for ring in rings]
    return coco_masks.merge(coco_masks.frPyObjects(flat, *size[::-1]))


def from_label_studio(packed: Sequence[int], size: Size) -> np.ndarray:
    """A brush's RGBA canvas, as bits: the number of values, their width, four widths of a length,
    and then runs. A run is a flag, a length, and one value to repeat or that many values.
    """
    bits = "".join(f"{byte:08b}" for byte in bytes(list(packed)))
    at = 0

    def take(width: int) -> int:
        nonlocal at
        if (at := at + width) > len(bits):
            raise ValueError("a brush's run lengths are cut off")
        return int(bits[at - width : at], 2)

    total = take(32)
    value_width = take(5) + 1
    length_widths = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1] or total > 4e6 * limits.MEGAPIXELS or value_width > 8:
        raise ValueError("a brush's run lengths do not add up to the image")
    canvas = np.zeros(total, np.uint8)
    done = 0
    while done < total:
        repeated = take(1)
        length = take(length_widths[take(2)]) + 1
        values = [take(value_width) for _ in range(1 if repeated else length)]
        canvas[done : done + length] = values[0] if repeated else values[: total - done]
        done += length
    alpha = canvas[3::4].reshape(size[::-1])
    return alpha > alpha.max() // 2  # the brush's edge is antialiased


def _require_whole(counts: Sequence[int], size: Size) -> None:
    whole = all(type(count) is int and count >= 0 for count in counts)
    if not whole or min(size) < 0 or sum(counts) != size[0] * size[1]:
        raise ValueError("its run lengths do not add up to the image")
    if size[0] * size[1] > 1e6 * limits.MEGAPIXELS:
        raise ValueError(f"a mask has more than {limits.MEGAPIXELS} megapixels")


def _expand(counts: Sequence[int], size: Size) -> np.ndarray:
    _require_whole(counts, size)
    return np.repeat(np.arange(len(counts)) % 2 == 1, np.array(counts, dtype=np.int64))


def _unpacked(text: Sequence[int]) -> list[int]:
    """Each letter, less 48, has five bits of a signed number and a sixth that says more follow.
    From the fourth on, a number is the difference from the one before last.
    """
    counts: list[int] = []
    number = bits = 0
    for letter in text:
        number = number | ((letter - 48) & 31) << bits
        bits = bits + 5
        if bits > 40:
            raise ValueError("a run is too long")
        if not (letter - 48) & 32:
            signed = number - (1 << bits) if number >> (bits - 1) else number
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            number = bits = 0
    return counts
