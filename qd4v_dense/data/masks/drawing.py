"""The colours of classes, and of right and wrong predictions."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

Palette = Sequence[Sequence[int]]

RIGHT, FALSE, CONFUSED, MISSED = "#3c6", "#f33", "#86f", "#fd0"  # of pixels and of boxes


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
