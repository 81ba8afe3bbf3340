"""Chooses three of an image's bands, and brings its values to 8 bits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qd4v_pretrain.core.errors import InputError, require

Bands = Sequence[int]  # the numbers, counted from 1, of the bands taken as red, green and blue


def require_bands(key: str, value: object) -> None:
    """None is valid: it names no bands."""
    valid = value is None or (
        isinstance(value, Sequence)
        and len(value) == 3
        and all(type(band) is int and band >= 1 for band in value)
    )
    require(valid, key, value, "three band numbers counted from 1, such as 4,3,2")


def take_bands(path: Path | str, values: np.ndarray, bands: Bands) -> np.ndarray:
    """(H, W, any number) to (H, W, 3)."""
    require_bands("bands", bands)
    if max(bands) > (count := values.shape[2]):
        raise InputError(
            f"{path}: has {count} band{'s' * (count > 1)}, but --bands names band {max(bands)}. "
            "Name bands that every image has, or remove this one."
        )
    return values[..., [band - 1 for band in bands]]


def to_eight_bits(path: Path | str, values: np.ndarray, white: int) -> np.ndarray:
    """`white` comes from the file's type and never from its pixels, so images stay comparable."""
    if values.dtype == np.uint8 and white == 255:
        return values
    if not (values.min() >= 0 and values.max() <= white):
        raise InputError(
            f"{path}: its values are not between 0 and {white}, so white is unknown. "
            "Scale all the images alike, to that range or to 8 bits."
        )
    return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
