"""Reads masks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from qd4v_core.data.decoding.frames import find_frame
from qd4v_core.data.decoding.images import decode_upright, open_image, orientation
from qd4v_core.errors import InputError
from qd4v_dense.data.masks.values import NO_DATA, NUMBERS, codes_of_colours

IGNORE = 255


class Mask(NamedTuple):
    """`codes` is (H, W). In a file with a palette they are indices, whose `colours` are (256,)."""

    codes: np.ndarray
    colours: np.ndarray | None = None

    def in_colours(self) -> np.ndarray:
        """The codes of what a viewer shows."""
        if self.colours is None:
            return self.codes
        return np.where(self.codes == NO_DATA, NO_DATA, self.colours.take(self.codes, mode="clip"))


def read_mask(
    path: Path | str, image: Path | str, drawn_on: str = "auto", objects: bool = False
) -> Mask:
    """Turned to lie on its upright image. With `objects`, every number or colour but 0 is 1."""
    with open_image(path) as file:
        if file.format in ("JPEG", "MPO"):
            raise InputError(f"{path}: JPEG changes a mask's values. Export the masks as PNG.")
        tagged = orientation(file) != 1
        upright = decode_upright(file)
        frame = find_frame(image, path, upright.size, "upright" if tagged else drawn_on)
        missing = _without_data(upright, getattr(file, "nodata", None))
        mask = _decode(path, upright, missing, objects)
    if objects:
        mask = Mask((mask.codes != 0).view(np.uint8))
    if missing is not None:
        mask = mask._replace(codes=np.where(missing, np.int32(NO_DATA), mask.codes.astype("i4")))
    return mask._replace(codes=frame.pixels(mask.codes))


def _without_data(image: Image.Image, nodata: float | None) -> np.ndarray | None:
    """Where a mask has NaN, or a GeoTIFF its `nodata`. Tools that paint shapes into a raster
    declare its background as nodata, so 0 stays a class.
    """
    if image.mode != "F" and not nodata:
        return None
    values = np.atleast_3d(np.asarray(image))[..., :3]
    missing = np.isnan(values)
    if nodata and image.mode == "F":
        with np.errstate(over="ignore"):  # the lowest float64 and float32 are both in use
            missing |= np.isclose(values, np.float32(nodata), rtol=1e-6)
    elif nodata:
        missing |= values == (nodata % 256 if -128 <= nodata < 0 else nodata)  # signed bytes
    return missing.all(axis=2) if missing.any() else None


def _decode(
    path: Path | str, image: Image.Image, missing: np.ndarray | None, objects: bool
) -> Mask:
    if image.mode == "P":
        colours = np.zeros(768, np.uint8)
        listed = image.getpalette() or []
        colours[: len(listed)] = listed
        return Mask(np.asarray(image), codes_of_colours(colours.reshape(256, 3)))
    if image.mode in ("1", "L"):
        return Mask(np.asarray(image.convert("L")))
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image) if missing is None else np.where(missing, 0, np.asarray(image))
        fits = objects or NUMBERS[0] <= values.min() <= values.max() <= NUMBERS[-1]
        if not fits or (values % 1).any():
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
