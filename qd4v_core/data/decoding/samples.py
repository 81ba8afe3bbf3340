"""Brings samples of more than 8 bits to 8."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qd4v_core.data.decoding.bands import ValueRange
from qd4v_core.errors import InputError

_STRAYS = 0.01  # of an image's samples may lie outside the range of their type
_FLOAT_MARGIN = 0.5  # by which floats may pass 0 and 1 without being strays
_AT_ONCE = 2**22  # samples, which bounds the memory of their copies as floats


@dataclass(frozen=True)
class Samples:
    """`values` are (H, W, bands), and `white` is the highest that their type is meant to hold.
    In an `inverted` image, that one is shown as black.
    """

    values: np.ndarray
    white: int
    nodata: float | None = None
    inverted: bool = False

    def is_valid(self, values: np.ndarray) -> np.ndarray:
        """For some of its values, whether each is a measurement."""
        return np.isfinite(values) & ~self._is_nodata(values)

    def _is_nodata(self, values: np.ndarray) -> np.ndarray:
        if self.nodata is None:
            return np.zeros(values.shape, bool)
        if values.dtype.kind != "f":
            return values == self.nodata
        with np.errstate(over="ignore"):  # a tag may state it with fewer digits
            return np.isclose(values, self.nodata, rtol=1e-6, atol=0, equal_nan=True)

    def eight_bits(self, name: Path | str, value_range: ValueRange | None = None) -> np.ndarray:
        """Values outside the range are clipped, and nodata becomes black."""
        if self.white > 1 and tuple(value_range or ()) == (0, 1):
            value_range = None  # that of floats, which would turn all other images white
        if value_range is None:
            self._require_own_range(name)
        black, white = value_range or (0, self.white)
        pixels = np.empty(self.values.shape, np.uint8)
        step = max(1, _AT_ONCE // self.values[0].size)
        # Single precision would lose a narrow range of large integers.
        exact = "float32" if value_range is None else "float64"
        for top in range(0, len(pixels), step):
            rows = self.values[top : top + step]
            with np.errstate(over="ignore"):
                levels = np.rint((rows.astype(exact) - black) * (255 / (white - black)))
            levels = levels.clip(0, 255)
            if self.inverted:
                levels = 255 - levels
            pixels[top : top + step] = np.where(self.is_valid(rows), levels, 0)
        return pixels

    def _require_own_range(self, name: Path | str) -> None:
        margin = _FLOAT_MARGIN if self.values.dtype.kind == "f" else 0
        strays = self.values[~((self.values >= -margin) & (self.values <= self.white + margin))]
        if np.count_nonzero(~self._is_nodata(strays)) > _STRAYS * self.values.size:
            raise InputError(
                f"{name}: its values are not between 0 and {self.white}, and the run has no other "
                "value_range, so white is unknown. Scale it as the training images are, or train "
                "on images like it."
            )


def white_of(dtype: np.dtype, bits: int = 16) -> int:
    return 1 if dtype.kind == "f" else 2 ** min(bits, 16) - 1
