"""Masks of single objects, as COCO, CVAT and Label Studio each pack them into run lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qd4v_pretrain.data import limits
from qd4v_pretrain.data.decoding.frames import Size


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

    def patch(self) -> np.ndarray:
        return _expand(self.counts, (self.width, self.height)).reshape(self.height, self.width)

    def on(self, size: Size) -> np.ndarray:
        """(H, W). What passes the image's edge is cut off."""
        whole, (left, top) = np.zeros(size[::-1], bool), (max(0, self.left), max(0, self.top))
        patch = self.patch()[top - self.top :, left - self.left :]
        target = whole[top : top + patch.shape[0], left : left + patch.shape[1]]
        target[:] = patch[: target.shape[0], : target.shape[1]]
        return whole


def from_coco(encoded: Any, size: Size) -> np.ndarray:
    """pycocotools' own decoder trusts the lengths, and reads memory that it should not."""
    counts = encoded["counts"]
    if isinstance(counts, str | bytes):
        counts = _unpacked(counts.encode() if isinstance(counts, str) else counts)
    if list(encoded["size"]) != [*size[::-1]]:
        raise ValueError("its run lengths do not add up to the image")
    return _expand(counts, size).reshape(size).T


def from_label_studio(packed: Sequence[int], size: Size) -> np.ndarray:
    """A brush's RGBA canvas, as bits: the number of values, their width, four widths of a length,
    and then runs. A run is a flag, a length, and one value to repeat or that many values.
    """
    bits, at = "".join(f"{byte:08b}" for byte in bytes(list(packed))), 0

    def take(width: int) -> int:
        nonlocal at
        if (at := at + width) > len(bits):
            raise ValueError("a brush's run lengths are cut off")
        return int(bits[at - width : at], 2)

    total, value_width = take(32), take(5) + 1
    length_widths = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1] or total > 4e6 * limits.MEGAPIXELS or value_width > 8:
        raise ValueError("a brush's run lengths do not add up to the image")
    canvas, done = np.zeros(total, np.uint8), 0
    while done < total:
        repeated, length = take(1), take(length_widths[take(2)]) + 1
        values = [take(value_width) for _ in range(1 if repeated else length)]
        canvas[done : done + length] = values[0] if repeated else values[: total - done]
        done += length
    alpha = canvas[3::4].reshape(size[::-1])
    return alpha > alpha.max() // 2  # the brush's edge is antialiased


def _expand(counts: Sequence[int], size: Size) -> np.ndarray:
    whole = all(type(count) is int and count >= 0 for count in counts)
    if not whole or min(size) < 0 or sum(counts) != size[0] * size[1]:
        raise ValueError("its run lengths do not add up to the image")
    if size[0] * size[1] > 1e6 * limits.MEGAPIXELS:
        raise ValueError(f"a mask has more than {limits.MEGAPIXELS} megapixels")
    return np.repeat(np.arange(len(counts)) % 2 == 1, np.array(counts, dtype=np.int64))


def _unpacked(text: Sequence[int]) -> list[int]:
    """Each letter, less 48, has five bits of a signed number and a sixth that says more follow.
    From the fourth on, a number is the difference from the one before last.
    """
    counts: list[int] = []
    number = bits = 0
    for letter in text:
        number, bits = number | ((letter - 48) & 31) << bits, bits + 5
        if bits > 40:
            raise ValueError("a run is too long")
        if not (letter - 48) & 32:
            signed = number - (number >> (bits - 1) << bits)
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            number = bits = 0
    return counts
