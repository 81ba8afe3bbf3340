"""Writes predicted masks as PNG files, and knows those that the first release wrote."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from qd4v_dense.data.masks.files import Palette
from qd4v_pretrain.core.ownership import encode_image, write_bytes
from qd4v_pretrain.data.decoding.images import open_image

_TAGS = {"Software": "qd4v"}


def write_mask(path: Path, mask: np.ndarray, palette: Palette) -> None:
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(bytes(int(value) for colour in palette for value in colour).ljust(768, b"\0"))
    write_png(path, image)


def write_png(path: Path, image: Image.Image) -> None:
    tags = PngInfo()
    for key, value in _TAGS.items():
        tags.add_text(key, value)
    write_bytes(path, encode_image(image, "PNG", pnginfo=tags))


def is_predicted_mask(path: Path) -> bool:
    """An image editor drops the tag, or adds others beside it."""
    with open_image(path) as image:
        return image.info == _TAGS
