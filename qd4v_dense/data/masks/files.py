"""Reads and draws masks."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from qd4v_dense.data.masks.values import NUMBERS, codes_of_colours
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.data.decoding.frames import find_frame
from qd4v_pretrain.data.decoding.images import decode_upright, open_image, orientation

IGNORE = 255

Palette = Sequence[Sequence[int]]


class Mask(NamedTuple):
    """`codes` is (H, W). In a file with a palette they are indices, whose `colours` are (256,)."""

    codes: np.ndarray
    colours: np.ndarray | None = None


def read_mask(path: Path | str, image: Path | str, drawn_on: str = "auto") -> Mask:
    """Turned to lie on its upright image."""
    with open_image(path) as file:
        if file.format in ("JPEG", "MPO"):
            raise InputError(f"{path}: JPEG changes a mask's values. Export the masks as PNG.")
        tagged = orientation(file) != 1
        upright = decode_upright(file)
        frame = find_frame(image, path, upright.size, "upright" if tagged else drawn_on)
        mask = _decode(path, upright)
    return mask._replace(codes=frame.pixels(mask.codes))


def _decode(path: Path | str, image: Image.Image) -> Mask:
    if image.mode == "P":
        colours = np.zeros(768, np.uint8)
        listed = image.getpalette() or []
        colours[: len(listed)] = listed
        return Mask(np.asarray(image), codes_of_colours(colours.reshape(256, 3)))
    if image.mode in ("1", "L"):
        return Mask(np.asarray(image.convert("L")))
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not (NUMBERS[0] <= values.min() <= values.max() <= NUMBERS[-1]) or (values % 1).any():
            raise InputError(
                f"{path}: a mask must hold whole numbers from {NUMBERS[0]} to {NUMBERS[-1]}. "
                "Save one class number for each pixel."
            )
        return Mask(values.astype(np.int32))
    pixels = np.asarray(image.convert("RGBA"))
    codes, alpha = codes_of_colours(pixels), pixels[..., 3]
    if (clear := alpha == 0).any():
        # Painted on an empty layer. What is left clear counts as black, unless the paint is black.
        if not codes[~clear].any():
            return Mask(alpha)
        if not codes[~clear].all():
            raise InputError(f"{path}: has both clear and black pixels. Give each class a colour.")
        codes = np.where(clear, 0, codes)
    return Mask(codes)


def overlay(image: Image.Image, mask: np.ndarray, palette: Palette) -> Image.Image:
    """The image under its classes' colours. Ignored pixels are darkened."""
    return Image.blend(image, with_palette(mask, palette).convert("RGB"), 0.55)


def overlay_on(small: Image.Image, mask: np.ndarray, palette: Palette) -> Image.Image:
    """As `overlay`, on a copy of the image that has been shrunk."""
    shrunk = Image.fromarray(mask).resize(small.size, Image.Resampling.NEAREST)
    return overlay(small, np.asarray(shrunk), palette)


def error_map(small: Image.Image, wrong: np.ndarray) -> Image.Image:
    """A dim grey copy of the image, which is red where its mask is `wrong`."""
    dim = small.convert("L").point(lambda value: value // 2).convert("RGB")
    marks = Image.fromarray(wrong).convert("L").resize(small.size, Image.Resampling.BOX)
    return Image.composite(Image.new("RGB", small.size, (255, 50, 40)), dim, marks)


def default_palette(count: int) -> list[list[int]]:
    """Hues a golden angle apart, so that neighbouring classes contrast."""
    shades = [
        (0.6 + i * 0.381966, 0.85 - 0.3 * (i // 8 % 2), 1 - 0.2 * (i % 3)) for i in range(count)
    ]
    return [[round(255 * x) for x in colorsys.hsv_to_rgb(h % 1, s, v)] for h, s, v in shades]


def with_palette(mask: np.ndarray, palette: Palette) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8))
    values = [int(value) for colour in palette for value in colour]
    image.putpalette(values + [0] * (768 - len(values)))
    return image
