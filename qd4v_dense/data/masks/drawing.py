"""Palettes, and masks drawn over their images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

Palette = Sequence[Sequence[int]]

RIGHT, FALSE, CONFUSED, MISSED = "#3c6", "#f33", "#86f", "#fd0"  # of pixels and of boxes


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


def legend_of(classes: Sequence[str], palette: Palette) -> dict[str, str]:
    """Each class's colour, as a page writes it."""
    pairs = zip(classes, palette, strict=True)
    return {name: "#" + bytes(list(colour)).hex() for name, colour in pairs}


def with_palette(mask: np.ndarray, palette: Palette) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8))
    values = [int(value) for colour in palette for value in colour]
    image.putpalette(values + [0] * (768 - len(values)))
    return image
