"""Opens images."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import numpy as np
from PIL import ExifTags, Image

from qd4v_core.data import limits
from qd4v_core.data.decoding.bands import Bands, BandsInRange, numbers_of, range_of, take_bands
from qd4v_core.data.decoding.kinds import is_dicom, why_unread
from qd4v_core.data.decoding.ranges import blended, in_own_range
from qd4v_core.data.decoding.samples import Samples, white_of
from qd4v_core.data.finding.files import open_file
from qd4v_core.errors import InputError
from qd4v_core.shrinking import raise_if_out_of_memory

if TYPE_CHECKING:
    from qd4v_core.data.decoding.dicom import Dicom
    from qd4v_core.data.decoding.tiffs import Tiff

    Stored = Image.Image | Tiff | Dicom

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_HEIF = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the others' further frames are previews and the like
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
_CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's, which begins with the sizes
_DEPTH_AT = 42  # bytes into that
_BOXES = 2**22  # bytes in which it is looked for


@contextmanager
def open_image(path: Path | str) -> Iterator[Stored]:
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


def _read_header(path: Path | str, file: BinaryIO) -> Stored:
    """Image.open warns at half of our limit, and can be silenced only for the whole process."""
    if (cause := why_unread(path)) is not None:  # many are TIFFs whose first page is a preview
        raise InputError(f"{path}: {cause}.")
    start = file.read(132)
    file.seek(0)
    if is_dicom(start):  # before TIFF, whose header its preamble may hold
        from qd4v_core.data.decoding.dicom import Dicom

        return Dicom(path, file)
    if start.startswith(_TIFF):
        from qd4v_core.data.decoding.tiffs import Tiff  # the device tests run without tifffile

        return Tiff(path, file)
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF and b"avif" not in start[12:32]:
        from pillow_heif import HeifImageFile

        with suppress(SyntaxError):
            return HeifImageFile(file)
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
        return "is a video, or HEIC or AVIF that cannot be read here. Convert it to JPEG"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the image. Run `git lfs pull`"
    return "is damaged, or no image that can be read. Save it as PNG or JPEG, or remove it"


def orientation(image: Stored) -> int:
    """The EXIF orientation: 1 is upright, and 5 to 8 exchange width and height."""
    try:
        value = (
            image.getexif().get(_TAG, 1) if isinstance(image, Image.Image) else image.orientation
        )
    except Exception:  # as in any viewer, a tag that cannot be read turns nothing
        return 1
    return int(value) if value in range(1, 9) else 1


def decode_upright(image: Stored) -> Image.Image:
    """With the values that are stored, as a mask needs them."""
    if not isinstance(image, Image.Image):
        tiff = _for_pillow(image)
        return tiff.decode_with_pillow() if tiff else _turn(image.classes(), image)
    image.load()  # a PNG's tags may follow its pixels
    return _turn(image, image)


def _as_tiff(stored: Stored) -> Tiff | None:
    is_ours = stored.format == "TIFF" and not isinstance(stored, Image.Image)
    return cast("Tiff", stored) if is_ours else None


def _for_pillow(stored: Stored) -> Tiff | None:
    tiff = _as_tiff(stored)
    return tiff if tiff and tiff.needs_pillow else None


def _turn(pixels: Image.Image, header: Stored) -> Image.Image:
    return pixels if (turn := orientation(header)) == 1 else pixels.transpose(_TURNS[turn])


def is_animation(stored: Stored) -> bool:
    return stored.format in _ANIMATED and getattr(stored, "is_animated", False)


def is_deep(stored: Stored) -> bool:
    """Whether it has more than 8 bits a sample, and so is read in a range."""
    if not isinstance(stored, Image.Image):
        return stored.is_deep
    return _has_deep_mode(stored) or _white_in(stored) is not None


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def samples_of(stored: Stored, name: Path | str, bands: Bands | None) -> Samples:
    """Of a deep image, as it is stored: the named `bands`, or else all but alpha."""
    if not isinstance(stored, Image.Image):
        return stored.samples(bands)
    if (white := _white_in(stored)) is not None:
        samples = _read_deep_samples(stored, white)
    else:
        values = np.atleast_3d(np.asarray(stored))
        samples = Samples(values, white_of(values.dtype))
    if numbers_of(bands) is None and samples.values.shape[2] < 3:
        return replace(samples, values=samples.values[..., :1])
    return replace(samples, values=take_bands(name, samples.values, bands))


def read_image(path: Path | str, bands: Bands | None = None) -> Image.Image:
    """An image as upright, 8-bit RGB. Alpha is dropped, unless `bands` names it."""
    with open_image(path) as stored:
        if is_animation(stored):
            raise InputError(
                f"{path}: is an animation. Save its frames as images, or remove it. To predict "
                "every frame of a GIF or PNG, name the file itself in `qd4v predict`."
            )
        return as_rgb(stored, path, bands)


def read_unscaled(path: Path | str) -> Image.Image:
    """For comparing images before a run's bands and range are known. It gives a blend of many
    bands, and a deep image in a range of its own.
    """
    with open_image(path) as stored:
        if (tiff := _as_tiff(stored)) and tiff.has_many_bands:
            return _turn(rgb_of(blended(tiff.every_band())), stored)
        if is_deep(stored):
            return _turn(rgb_of(in_own_range(samples_of(stored, path, None))), stored)
        return as_rgb(stored, path)


def as_rgb(stored: Stored, name: Path | str, bands: Bands | None = None) -> Image.Image:
    """As `read_image`, of one that is open. It gives a copy."""
    numbers = numbers_of(bands)
    value_range = range_of(bands)
    if isinstance(bands, BandsInRange) and bands.refuses_dark and is_deep(stored):
        image = as_rgb(stored, name, numbers)
        if 0 < np.asarray(image).max() <= 64:  # which 14 bits in a file of 16 reach
            raise InputError(
                f"{name}: its values fill at most a quarter of their type's range, as 12 bits do "
                "in a 16-bit file, so it would be seen nearly black. The run learnt from 8-bit "
                "images, and does not know its scale. Convert it to 8 bits as those were, or "
                "train with a value_range such as [0, 4095]."
            )
        return image
    # Pillow's conversion clips deep grey at 255, and turns JPEG 2000's brightest colours black.
    spoilt = isinstance(stored, Image.Image) and (
        _has_deep_mode(stored) or stored.format == "JPEG2000"
    )
    if (value_range or spoilt) and is_deep(stored):
        pixels = samples_of(stored, name, numbers).eight_bits(name, value_range)
        return _turn(rgb_of(pixels), stored)
    if not isinstance(stored, Image.Image) and not _for_pillow(stored):
        return _turn(stored.colours(numbers), stored).convert("RGB")
    image = decode_upright(stored)
    if image.mode == "P":
        image = image.convert("RGBA").convert("RGB")
    if numbers is None:
        return image.convert("RGB")
    if image.mode not in ("L", "LA", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return Image.fromarray(take_bands(name, np.atleast_3d(np.asarray(image)), numbers))


def rgb_of(pixels: np.ndarray) -> Image.Image:
    """From bytes, (H, W, 1) or (H, W, 3)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def _white_in(image: Any) -> int | None:
    """Of a Pillow image that is open and not yet loaded, if its file has such samples."""
    if not getattr(image, "tile", None):
        return None
    arguments = image.tile[0][3]
    if image.format == "PNG" and arguments in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return 65535
    if image.format == "PPM" and image.tile[0][0] == "ppm" and image.mode == "RGB":
        return arguments[-1] if arguments[-1] > 255 else None
    if image.format == "JPEG2000":
        image.fp.seek(0)
        start = image.fp.read(_BOXES)
        bits = (start[start.index(_CODESTREAM) + _DEPTH_AT] & 0x7F) + 1
        return 2 ** min(bits, 16) - 1 if bits > 8 else None
    return None


def _read_deep_samples(image: Any, white: int) -> Samples:
    """With any alpha."""
    import imagecodecs

    image.fp.seek(0)
    content = image.fp.read()
    if image.format == "PPM":
        shape = (image.height, image.width, 3)
        values = np.ndarray(shape, ">u2", content, image.tile[0][2]).astype(np.uint16)
    elif image.format == "PNG":
        values = imagecodecs.png_decode(content)
    else:
        values = imagecodecs.jpeg2k_decode(content)
    return Samples(np.atleast_3d(values), white)
