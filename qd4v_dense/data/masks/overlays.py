"""Draws masks and their mistakes over an image, which stays visible."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageEnhance

from qd4v_dense.data.masks.conventions import is_background
from qd4v_dense.data.masks.drawing import CONFUSED, FALSE, MISSED, Palette, legend_of, with_palette
from qd4v_dense.data.masks.files import IGNORE

# Opacities, of 255.
_INSIDE = 95
_OUTLINE = 200
_MISTAKE = 200
_SATURATION = 0.4  # of the photo under a tint, so that the hue stays that of the legend
_SIDE_FOR_A_PIXEL = 700  # an outline is this many times thinner than the image is long


def unpainted_class(classes: Sequence[str]) -> int | None:
    """The class that is called background, or else the first of two, or an unnamed 0."""
    for index, name in enumerate(classes):
        if is_background(name):
            return index
    return 0 if len(classes) == 2 or classes[0] == "0" else None


def overlay_legend(classes: Sequence[str], palette: Palette) -> dict[str, str | None]:
    """With no colour for the class that is not painted."""
    legend: dict[str, str | None] = {**legend_of(classes, palette)}
    if (unpainted := unpainted_class(classes)) is not None:
        legend[classes[unpainted]] = None
    return legend


def overlay(
    image: Image.Image, mask: np.ndarray, palette: Palette, classes: Sequence[str]
) -> Image.Image:
    """A copy with each class tinted and outlined, but for the background. Ignored pixels are
    darkened. `image` may have been shrunk.
    """
    mask = np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST))
    opacity = np.full(mask.shape, _INSIDE, np.uint8)
    width = max(1, max(image.size) // _SIDE_FOR_A_PIXEL)
    opacity[_outlines(mask, width) & (mask != IGNORE)] = _OUTLINE
    if (unpainted := unpainted_class(classes)) is not None:
        opacity[mask == unpainted] = 0
    colours = with_palette(mask, palette).convert("RGB")
    tinted = Image.fromarray((opacity > 0) & (mask != IGNORE))
    under = Image.composite(ImageEnhance.Color(image).enhance(_SATURATION), image, tinted)
    return Image.composite(colours, under, Image.fromarray(opacity))


def _outlines(mask: np.ndarray, width: int) -> np.ndarray:
    found = np.zeros(mask.shape, bool)
    for own, marks in ((mask, found), (mask.T, found.T)):
        differs = own[width:] != own[:-width]
        marks[width:] |= differs
        marks[:-width] |= differs
    return found


def mistakes(
    image: Image.Image, truth: np.ndarray, found: np.ndarray, classes: Sequence[str]
) -> tuple[Image.Image, str]:
    """A grey copy with the missed and the false pixels of one class, and that class's name.

    A wrong pixel is missed by one class and false for another, so the colours are those of the
    class with the most wrong pixels, besides the background. Other mistakes get a third colour.
    """
    wrong = (truth != found) & (truth != IGNORE)
    counts = np.bincount(np.concatenate([truth[wrong], found[wrong]]), minlength=len(classes))
    if (unpainted := unpainted_class(classes)) is not None:
        counts[unpainted] = -1
    chosen = int(counts.argmax())
    missed = wrong & (truth == chosen)
    false = wrong & (found == chosen)
    drawn = image.convert("L").point(lambda value: value * 2 // 3).convert("RGB")
    for colour, pixels in ((CONFUSED, wrong & ~missed & ~false), (MISSED, missed), (FALSE, false)):
        marks = Image.fromarray(pixels * np.uint8(_MISTAKE))
        drawn.paste(ImageColor.getrgb(colour), mask=marks.resize(image.size, Image.Resampling.BOX))
    return drawn, classes[chosen]
