"""Opens pictures."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading import limits
from qd4v_pretrain.reading.files import open_file

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns at half of our limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def open_image(path: Path | str) -> Iterator[Image.Image]:
    """Open a picture or a mask as stored. A failure to decode it becomes an InputError."""
    with open_file(path) as file:
        try:
            with Image.open(file, formats=_formats()) as image:
                if image.width * image.height > limits.MEGAPIXELS * 1e6:
                    raise Image.DecompressionBombError
                yield image
        except InputError:
            raise
        except Image.DecompressionBombError:
            raise InputError(
                f"{path}: has more than {limits.MEGAPIXELS} megapixels. Cut it into tiles."
            ) from None
        except Image.UnidentifiedImageError:
            raise InputError(f"{path}: {_what_it_is(path)}.") from None
        except Exception as error:  # the decoders fail in many ways
            raise InputError(f"{path}: cannot be read ({error}). Replace or remove it.") from None


@cache
def _formats() -> list[str]:
    """Not all that Pillow knows: for some it would start another program."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _what_it_is(path: Path | str) -> str:
    with open_file(path) as file:
        start = file.read(64)
    if not start:
        return "is empty. Replace or remove it"
    if start[4:8] == b"ftyp":
        return "is HEIC, AVIF or a video, which cannot be read here. Convert it to JPEG"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the picture. Run `git lfs pull`"
    return "is damaged, or no picture that can be read. Save it as PNG or JPEG, or remove it"


def orientation(image: Image.Image) -> int:
    """The EXIF orientation: 1 is upright, and 5 to 8 exchange width and height."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # as in any viewer, a tag that cannot be read turns nothing
        return 1
    return int(value) if value in range(1, 9) else 1


def stored_size(image: Any) -> tuple[int, int]:
    return (image.tag_v2[256], image.tag_v2[257]) if image.format == "TIFF" else image.size


def decode_upright(image: Any) -> Image.Image:
    if image.format == "TIFF" and image.is_animated:
        first = image.size
        image.seek(1)
        if image.size == first:  # a smaller page is only a preview
            raise ValueError("it is a stack of pages, and each must be a file of its own")
        image.seek(0)
    if image.format == "PNG":  # its tags may follow its pixels
        image.load()
    turn = orientation(image)
    image.load()
    # Pillow turns a TIFF as it loads it.
    return image if turn == 1 or image.format == "TIFF" else image.transpose(_TURNS[turn])


def read_picture(path: Path | str) -> Image.Image:
    """A picture as upright, 8-bit RGB. Alpha is dropped."""
    with open_image(path) as stored:
        image = decode_upright(stored)
        if image.mode == "F" or image.mode.startswith("I"):
            image = _to_eight_bits(image)
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which would turn a 16-bit picture white.
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values are not between 0 and {white}, so white is unknown")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
