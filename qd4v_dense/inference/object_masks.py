"""The masks of a detector's objects at the image's size, for images too crowded to hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from qd4v_core.data.decoding.frames import Size
from qd4v_dense.boxes.masks import MOST_PIXELS
from qd4v_dense.data.boxes.run_lengths import Bitmap


def whole_masks(bitmaps: Sequence[Bitmap], size: Size) -> np.ndarray | ObjectMasks:
    """(n, H, W) booleans: an array if that is small enough."""
    masks = ObjectMasks(bitmaps, size)
    return np.asarray(masks) if masks.size <= MOST_PIXELS else masks


class ObjectMasks(NDArrayOperatorsMixin):
    """Reads like an array (n, H, W) of booleans, and paints each mask when it is needed.

    Iterating, indexing, `sum` and `any` take the memory of their result and of one mask.
    Whatever else NumPy can do with it makes the whole array.
    """

    dtype = np.dtype(bool)
    ndim = 3

    def __init__(self, bitmaps: Sequence[Bitmap], size: Size) -> None:
        self._bitmaps = bitmaps
        self._image_size = size
        self.shape = (len(bitmaps), size[1], size[0])
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._bitmaps)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (bitmap.on(self._image_size) for bitmap in self._bitmaps)

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis:
            first, rest = slice(None), [Ellipsis, *rest][-2:]
        rows = np.arange(len(self))[first]
        if rows.ndim == 0:
            return self._bitmaps[int(rows)].on(self._image_size)[tuple(rest)]
        lists_of_places = not isinstance(first, slice) and any(np.ndim(index) for index in rest)
        if rows.ndim > 1 or lists_of_places:  # which NumPy broadcasts together
            return np.asarray(self)[key]
        chosen = [self._bitmaps[row] for row in rows.tolist()]
        if not rest:
            return whole_masks(chosen, self._image_size)
        if not chosen:
            return np.zeros((0, *self.shape[1:]), bool)[(slice(None), *rest)]
        return np.stack([x.on(self._image_size)[tuple(rest)].copy() for x in chosen])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        masks = np.zeros(self.shape, dtype or bool)
        for whole, bitmap in zip(masks, self._bitmaps, strict=True):
            whole[_window(bitmap)] = bitmap.patch()
        return masks

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(x) if isinstance(x, ObjectMasks) else x for x in inputs]
        if "out" in options:  # as in `masks &= other`, whose result takes the name
            options["out"] = tuple(None if x is self else x for x in options["out"])
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"ObjectMasks(shape={self.shape})"

    def sum(self, axis: Any = None, **options: Any) -> Any:
        """Over the objects, how many cover each pixel. Over the other axes, each one's area."""
        axes = set(range(3)) if axis is None else {x % 3 for x in np.atleast_1d(axis).tolist()}
        shape = [1 if own in axes else length for own, length in enumerate(self.shape)]
        totals = np.zeros(shape, np.int64)
        for row, bitmap in enumerate(self._bitmaps):
            places = (slice(row, row + 1), *_window(bitmap))
            window = tuple(slice(None) if own in axes else x for own, x in enumerate(places))
            totals[window] += bitmap.patch()[None].sum(axis=tuple(axes), keepdims=True)
        return totals.sum(axis, **options)

    def any(self, axis: Any = None, **options: Any) -> Any:
        return self.sum(axis, keepdims=True).any(axis, **options)


def _window(bitmap: Bitmap) -> tuple[slice, slice]:
    rows = slice(bitmap.top, bitmap.top + bitmap.height)
    return rows, slice(bitmap.left, bitmap.left + bitmap.width)
