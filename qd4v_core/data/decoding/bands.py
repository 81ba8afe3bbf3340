"""Says which three of an image's bands are red, green and blue, and what is black and white."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.errors import InputError, require

ValueRange = Sequence[float]  # the values of black and white, in images of more than 8 bits


@dataclass(frozen=True)
class BandsInRange:
    """A run's two settings for reading images, which are handed down as one value.

    A run with no range `refuses_dark` deep images, if it is known to have learnt from 8 bits.
    """

    numbers: tuple[int, ...] | None
    value_range: tuple[float, ...] | None
    refuses_dark: bool = False


# The numbers, counted from 1, of the bands taken as red, green and blue, or those with a range.
Bands = Sequence[int] | BandsInRange


def in_range(bands: Bands | None, value_range: ValueRange | None) -> Bands | None:
    """Without a range, an image's sample type says what white is."""
    numbers = numbers_of(bands)
    if not value_range:
        return numbers
    require_range("value_range", value_range)
    return BandsInRange(None if numbers is None else tuple(numbers), tuple(value_range))


def bands_in(settings: Mapping[str, Any]) -> Bands | None:
    """Of settings that may have the keys ``bands`` and ``value_range``."""
    return in_range(settings.get("bands"), settings.get("value_range"))


def as_settings(bands: Bands | None) -> dict[str, list[Any]]:
    """The reverse of `bands_in`, with only the keys that are set."""
    both = {"bands": numbers_of(bands), "value_range": range_of(bands)}
    return {key: list(value) for key, value in both.items() if value is not None}


def renumbered(own: Bands | None, numbers: Bands | None) -> Bands | None:
    """A run's `own` bands, for images whose bands are in another order. The range stays."""
    return in_range(numbers or own, range_of(own))


def for_eight_bits(bands: Bands | None) -> Bands | None:
    """For a run that has seen only 8-bit images, and so may not know a deeper one's scale."""
    if range_of(bands):
        return bands
    numbers = numbers_of(bands)
    return BandsInRange(None if numbers is None else tuple(numbers), None, refuses_dark=True)


def numbers_of(bands: Bands | None) -> Sequence[int] | None:
    return bands.numbers if isinstance(bands, BandsInRange) else bands


def range_of(bands: Bands | None) -> ValueRange | None:
    return bands.value_range if isinstance(bands, BandsInRange) else None


def require_bands(key: str, value: object) -> None:
    """None is valid: it names no bands."""
    valid = value is None or (
        isinstance(value, Sequence)
        and len(value) == 3
        and all(type(band) is int and band >= 1 for band in value)
    )
    require(valid, key, value, "three band numbers counted from 1, such as 4,3,2")


def require_range(key: str, value: object) -> None:
    """None is valid: it leaves the range to the training images."""
    valid = value is None or (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(type(end) in (int, float) and math.isfinite(end) for end in value)
        and value[0] < value[1]
    )
    require(valid, key, value, "the values of black and white, such as [0, 4095]")


def take_bands(path: Path | str, values: np.ndarray, bands: Bands | None) -> np.ndarray:
    """(H, W, any number) to (H, W, 3): the named bands, or else the first three."""
    numbers = numbers_of(bands) or (1, 2, 3)
    require_bands("bands", numbers)
    if max(numbers) > (count := values.shape[2]):
        has = "1 band" if count == 1 else f"{count} bands"
        raise InputError(
            f"{path}: has {has}, but --bands names band {max(numbers)}. "
            "Name bands that every image has, or remove this one."
        )
    return values[..., [band - 1 for band in numbers]]
