"""Writes text on an image."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont

LARGEST_MARKED = 1600  # pixels: beyond this side, lines and letters grow no more


def draw_caption(image: Image.Image, text: str) -> Image.Image:
    """A copy, with the text in its corner."""
    drawn = image.copy()
    font = font_of(max(11, min(max(image.size), LARGEST_MARKED) // 28))
    pen = ImageDraw.Draw(drawn)
    *_, right, bottom = pen.textbbox((3, 2), text, font)
    pen.rectangle((0, 0, right + 3, bottom + 3), "black")
    pen.text((3, 2), text, "white", font)
    return drawn


@cache
def font_of(size: int) -> ImageFont.FreeTypeFont:
    from matplotlib import font_manager  # which is slow to import

    return ImageFont.truetype(str(font_manager.findfont("DejaVu Sans")), size)
