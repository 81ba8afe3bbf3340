"""Reads, writes and draws index masks."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.images import open_image, orientation
from qd4v_pretrain.runs import atomic_path

IGNORE = 255

Palette = Sequence[Sequence[int]]

_UPRIGHT = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_mask(path: Path | str, picture: Path | str) -> np.ndarray:
    """The values in a mask file (H, W), turned to lie on its upright picture."""
    with open_image(picture) as header:
        turn, stored = orientation(header), header.size
    upright = stored[::-1] if turn in _UPRIGHT else stored
    with open_image(path) as file:
        if file.format == "JPEG":
            raise InputError(f"{path}: JPEG changes a mask's values. Export the masks as PNG.")
        tagged = orientation(file) != 1
        mask = ImageOps.exif_transpose(file)
    if turn != 1 and not tagged and mask.size == stored:
        if upright == stored:
            raise InputError(
                f"{picture}: its EXIF orientation is {turn}, and {path} could have been drawn "
                "either way up. Save the picture as it was labelled, without the tag."
            )
        mask = mask.transpose(_UPRIGHT[turn])
    if mask.size != upright:
        raise InputError(
            f"{path}: the mask is {mask.width}x{mask.height} but its picture is "
            f"{upright[0]}x{upright[1]}. Export it at the picture's size."
        )
    values = np.asarray(mask)
    if values.ndim == 3:
        colours = values[..., :1] if mask.mode == "LA" else values[..., :3]
        if (colours != colours[..., :1]).any():
            raise InputError(f"{path}: the mask is in colour. Save one class number per pixel.")
        values = colours[..., 0]
    if mask.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise InputError(f"{path}: a mask must hold whole numbers from 0 to 65535. Save it as PNG.")
    return values.astype(np.uint16) if mask.mode != "1" else (values != 0).astype(np.uint16)


def write_mask(path: Path, mask: np.ndarray, palette: Palette) -> None:
    tags = PngInfo()
    tags.add_text("Software", "qd4v")
    with atomic_path(path) as partial:
        _with_palette(mask, palette).save(partial, format="PNG", pnginfo=tags)


def is_prediction(path: Path) -> bool:
    """Whether `write_mask` wrote this file."""
    with open_image(path) as image:
        return image.info.get("Software") == "qd4v"


def overlay(picture: Image.Image, mask: np.ndarray, palette: Palette) -> Image.Image:
    """The picture under its classes' colours. Ignored pixels are darkened."""
    return Image.blend(picture, _with_palette(mask, palette).convert("RGB"), 0.55)


def default_palette(count: int) -> list[list[int]]:
    """Hues a golden angle apart, so that neighbouring classes contrast."""
    shades = [
        (0.6 + i * 0.381966, 0.85 - 0.3 * (i // 8 % 2), 1 - 0.2 * (i % 3)) for i in range(count)
    ]
    return [[round(255 * x) for x in colorsys.hsv_to_rgb(h % 1, s, v)] for h, s, v in shades]


def _with_palette(mask: np.ndarray, palette: Palette) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8))
    values = [int(value) for colour in palette for value in colour]
    image.putpalette(values + [0] * (768 - len(values)))
    return image
