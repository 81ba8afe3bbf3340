"""Says what the pixels that pydicom decodes stand for."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from PIL import Image
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from qd4v_core.data.decoding.bands import Bands, numbers_of, take_bands
from qd4v_core.data.decoding.samples import Samples, white_of
from qd4v_core.errors import InputError


class Dicom:
    """The one image of an open file. Until it is asked for pixels, only the header is read."""

    format = "DICOM"
    orientation = 1

    def __init__(self, path: Path | str, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._header = header = pydicom.dcmread(file, stop_before_pixels=True)
        if "Rows" not in header:
            raise InputError(f"{path}: is a DICOM file with no image in it. Remove it.")
        if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
            raise InputError(f"{path}: is a stack of {frames} frames. Save each as its own file.")
        self.size = self.width, self.height = int(header.Columns), int(header.Rows)
        self.info: dict[str, Any] = {}
        self.bits = int(header.get("BitsStored") or header.BitsAllocated)
        self.bands = int(header.SamplesPerPixel)
        self._kind = header.PhotometricInterpretation
        self._is_inverted = self._kind == "MONOCHROME1"

    @property
    def is_deep(self) -> bool:
        return self.bits > 8 and self._kind != "PALETTE COLOR"

    def samples(self, bands: Bands | None) -> Samples:
        """In the modality's own units, such as Hounsfield's, so that scanners are comparable."""
        stored = self._stored()
        values = apply_modality_lut(stored, self._header).astype(np.float32)
        if (padding := self._header.get("PixelPaddingValue")) is not None:
            ends = (padding, self._header.get("PixelPaddingRangeLimit", padding))
            values[(stored >= min(ends)) & (stored <= max(ends))] = np.nan
        if numbers_of(bands) is not None:
            values = take_bands(self._path, values, bands)
        return Samples(values, white_of(stored.dtype, self.bits), np.nan, self._is_inverted)

    def colours(self, bands: Bands | None) -> Image.Image:
        """With 8 bits a sample, as their type says."""
        if self.is_deep:
            pixels = self.samples(None).eight_bits(self._path)
        elif self._kind == "PALETTE COLOR":
            pixels = apply_color_lut(self._stored()[..., 0], self._header)[..., :3]
            pixels = pixels if pixels.dtype == np.uint8 else pixels >> 8
        else:
            samples = Samples(self._stored(), 2**self.bits - 1, None, self._is_inverted)
            pixels = samples.eight_bits(self._path)
        default = (1, 2, 3) if pixels.shape[2] == 3 else (1, 1, 1)
        pixels = take_bands(self._path, pixels, numbers_of(bands) or default)
        return Image.fromarray(pixels.astype(np.uint8))

    def classes(self) -> Image.Image:
        """As stored, for a mask."""
        if self.bands > 1:
            return self.colours(None)
        return Image.fromarray(self._stored()[..., 0].astype(np.int32))

    def _stored(self) -> np.ndarray:
        """(H, W, bands), with any colours as RGB."""
        self._file.seek(0)
        return np.atleast_3d(pixel_array(pydicom.dcmread(self._file)))
