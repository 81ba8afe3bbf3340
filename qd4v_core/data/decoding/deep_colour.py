"""Reads the samples of more than 8 bits that Pillow would cut to 8, or shift."""

from typing import Any

import numpy as np

from qd4v_core.data.decoding.samples import Samples

_CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's, which begins with the sizes
_DEPTH_AT = 42  # bytes into that
_BOXES = 2**22  # bytes in which it is looked for


def white_in(image: Any) -> int | None:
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


def read_samples(image: Any, white: int) -> Samples:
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
