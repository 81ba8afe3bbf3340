"""Opens images."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.work.shrinking import raise_if_out_of_memory
from qd4v_pretrain.data import limits
from qd4v_pretrain.data.decoding.bands import Bands, take_bands, to_eight_bits
from qd4v_pretrain.data.finding.files import open_file

if TYPE_CHECKING:
    from qd4v_pretrain.data.decoding.tiffs import Tiff

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM", "AVIF")
_TAG = ExifTags.Base.Orientation
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def open_image(path: Path | str) -> Iterator[Image.Image | Tiff]:
    """Open an image or a mask as stored. A failure to decode it becomes an InputError."""
    with open_file(path) as file:
        try:
            image = _read_header(path, file)
            if image.width * image.height > limits.MEGAPIXELS * 1e6:
                raise InputError(
                    f"{path}: has more than {limits.MEGAPIXELS} megapixels. Cut it into tiles."
                )
            yield image
        except InputError:
            raise
        except Exception as error:  # the decoders fail in many ways
            raise_if_out_of_memory(error, path)
            raise InputError(f"{path}: cannot be read ({error}). Replace or remove it.") from None


def _read_header(path: Path | str, file: BinaryIO) -> Image.Image | Tiff:
    """Image.open warns at half of our limit, and can be silenced only for the whole process."""
    start = file.read(64)
    file.seek(0)
    if start.startswith(_TIFF):
        from qd4v_pretrain.data.decoding.tiffs import Tiff  # the device tests run without tifffile

        return Tiff(path, file)
    for opener, accepts in _formats():
        if accepts(start) is True:  # a string says why this build of Pillow cannot
            with suppress(SyntaxError):  # Pillow's word for a header that it cannot read
                return opener(file, "")
            break
    raise InputError(f"{path}: {_what_it_is(start)}.")


@cache
def _formats() -> list[Any]:
    """Not all that Pillow knows: for some it would start another program."""
    Image.init()
    return [Image.OPEN[name] for name in _FORMATS if name in Image.OPEN]


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty. Replace or remove it"
    if start[4:8] == b"ftyp":
        return "is HEIC, AVIF or a video, which cannot be read here. Convert it to JPEG"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the image. Run `git lfs pull`"
    return "is damaged, or no image that can be read. Save it as PNG or JPEG, or remove it"


def orientation(image: Image.Image | Tiff) -> int:
    """The EXIF orientation: 1 is upright, and 5 to 8 exchange width and height."""
    try:
        value = (
            image.getexif().get(_TAG, 1) if isinstance(image, Image.Image) else image.orientation
        )
    except Exception:  # as in any viewer, a tag that cannot be read turns nothing
        return 1
    return int(value) if value in range(1, 9) else 1


def decode_upright(image: Image.Image | Tiff) -> Image.Image:
    """With the values that are stored, as a mask needs them."""
    if not isinstance(image, Image.Image):
        return image.decode_with_pillow() if image.needs_pillow else _turn(image.classes(), image)
    image.load()  # a PNG's tags may follow its pixels
    return _turn(image, image)


def _turn(pixels: Image.Image, header: Image.Image | Tiff) -> Image.Image:
    return pixels if (turn := orientation(header)) == 1 else pixels.transpose(_TURNS[turn])


def read_image(path: Path | str, bands: Bands | None = None) -> Image.Image:
    """An image as upright, 8-bit RGB. Alpha is dropped, unless `bands` names it."""
    with open_image(path) as stored:
        if not isinstance(stored, Image.Image) and not stored.needs_pillow:
            return _turn(stored.colours(bands), stored).convert("RGB")
        return as_rgb(stored, path, bands)


def as_rgb(stored: Image.Image | Tiff, name: Path | str, bands: Bands | None = None) -> Image.Image:
    """As `read_image`, of one that is open. It gives a copy."""
    image = decode_upright(stored)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips at 255, which would turn a 16-bit image white.
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(to_eight_bits(name, np.asarray(image), white))
    if image.mode == "P":
        image = image.convert("RGBA").convert("RGB")
    if bands is None:
        return image.convert("RGB")
    if image.mode not in ("L", "LA", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return Image.fromarray(take_bands(name, np.atleast_3d(np.asarray(image)), bands))
