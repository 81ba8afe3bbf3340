"""Says what the samples that tifffile decodes stand for: colours, or a mask's classes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile

from qd4v_core.data import limits
from qd4v_core.data.decoding.bands import Bands, numbers_of, take_bands
from qd4v_core.data.decoding.samples import Samples, white_of
from qd4v_core.errors import InputError

_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_LEGACY = (COMPRESSION.CCITTRLE, COMPRESSION.CCITT_T4, COMPRESSION.CCITT_T6, COMPRESSION.OJPEG)
_reading = ContextVar("reading", default=False)


def _is_news(record: logging.LogRecord) -> bool:
    return not (_reading.get() and "GDAL_NODATA" in record.getMessage())


@contextmanager
def _quietly() -> Iterator[None]:
    """tifffile logs a warning at GDAL's usual nodata for floats. Its other callers still get it."""
    logging.getLogger("tifffile").addFilter(_is_news)
    token = _reading.set(True)
    try:
        yield
    finally:
        _reading.reset(token)


class Tiff:
    """The main image of an open file. Until it is asked for pixels, only the header is read."""

    format = "TIFF"

    @_quietly()
    def __init__(self, path: Path | str, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._tiff: Any = TiffFile(file)
        pages = self._tiff.pages
        if not pages:
            raise ValueError("it is truncated, or holds no image")
        page: Any = next(filter(_is_main, pages), pages[0]).keyframe
        self._page = page
        self.size = self.width, self.height = _size(page)
        self.info: dict[str, Any] = {}
        self.orientation = page.tags.valueof("Orientation", 1)
        self.bits = int(np.max(page.bitspersample))
        self.bands = int(page.samplesperpixel)
        self._kind, self._extras = page.photometric, page.extrasamples
        if page.compression == COMPRESSION.JPEG and self._kind != PHOTOMETRIC.YCBCR:
            # tifffile picks JPEG's colour conversion by these tags, and these bands need none.
            if page.planarconfig == PLANARCONFIG.SEPARATE:
                page.photometric = PHOTOMETRIC.MINISBLACK
            elif self.bands == 3 and self._kind in _GREY:
                page.photometric, page.extrasamples = PHOTOMETRIC.RGB, ()

    @property
    def needs_pillow(self) -> bool:
        """tifffile converts no colours but JPEG's, and its older releases read no faxes."""
        compression = self._page.compression
        if self._kind == PHOTOMETRIC.YCBCR and compression == COMPRESSION.JPEG:
            return self._page.planarconfig == PLANARCONFIG.SEPARATE
        if self._kind == PHOTOMETRIC.YCBCR:
            return compression != COMPRESSION.NONE
        return compression in _LEGACY or self._kind == PHOTOMETRIC.CIELAB

    def decode_with_pillow(self) -> Image.Image:
        """Upright, because Pillow turns a TIFF as it loads it."""
        if self._source() is not self._page:
            raise ValueError("its channels have a compression that cannot be read")
        self._file.seek(0)
        image = TiffImageFile(self._file)
        image.seek(self._page.index)
        image.load()
        return image

    @property
    def is_deep(self) -> bool:
        """Whether its samples are measurements of more than 8 bits, and not inks or indices."""
        plain = self._kind in (*_GREY, PHOTOMETRIC.RGB) and not self.needs_pillow
        return plain and self.bits > 8

    @property
    def nodata(self) -> float | None:
        text = self._page.tags.valueof("GDAL_NODATA")
        return None if text is None else float(text.replace(",", "."))

    @property
    def has_many_bands(self) -> bool:
        """Whether it has two, or more than three, that are neither alpha nor inks."""
        count = self.bands - len(self._alphas())
        return self._kind in (*_GREY, PHOTOMETRIC.RGB) and count not in (1, 3)

    def every_band(self) -> Samples:
        values = self._samples()
        return Samples(values, white_of(values.dtype, self.bits), self.nodata, self._is_inverted)

    def samples(self, bands: Bands | None) -> Samples:
        """Those of the named `bands`, or else its one or three that are not alpha."""
        whole = self.every_band()
        values = whole.values
        if numbers_of(bands) is not None:
            values = take_bands(self._path, values, bands)
        elif values.shape[2] not in (1, 3) or self._alphas():
            values = values[..., self._colour_bands(values)]
        return replace(whole, values=values)

    def colours(self, bands: Bands | None) -> Image.Image:
        """As stored, with 8 bits a sample as their type says. Named `bands` come back as RGB."""
        values = self._samples()
        count = values.shape[2] - len(self._alphas())
        numbers = numbers_of(bands)
        if self._kind == PHOTOMETRIC.PALETTE and count == 1:
            values = self._palette()[values[..., 0]]
        elif self._kind == PHOTOMETRIC.SEPARATED and count == 4:
            values = self._as_rgb("CMYK", values[..., :4])
        elif numbers is not None:
            return Image.fromarray(self._eight_bits(take_bands(self._path, values, numbers)))
        else:
            return self._grey_or_rgb(values, len(self._colour_bands(values)))
        return Image.fromarray(take_bands(self._path, values, numbers))

    def _colour_bands(self, values: np.ndarray) -> list[int]:
        kept = [band for band in range(values.shape[2]) if band not in self._alphas()]
        if len(kept) in (1, 3):
            return kept
        if len(kept) == 4 and self._kind == PHOTOMETRIC.RGB and self._is_opaque(values[..., 3:]):
            return kept[:3]  # OpenCV writes alpha without declaring it
        raise InputError(
            f"{self._path}: has {values.shape[2]} bands. Pass --bands R,G,B with the numbers, "
            "counted from 1, of the three to use as red, green and blue."
        )

    def classes(self) -> Image.Image:
        """As stored, for a mask, whose numbers are not brightness and so are not scaled."""
        values = self._samples()
        count = values.shape[2] - len(self._alphas())
        if self._kind == PHOTOMETRIC.SEPARATED and count == 4:
            return self.colours(None)
        if self._kind == PHOTOMETRIC.RGB and values.shape[2] == 4:
            count = 3  # OpenCV writes alpha without declaring it
        if count not in (1, 3):
            raise InputError(
                f"{self._path}: has {count} bands. Save a mask as one band of class numbers, "
                "or as RGB."
            )
        if self._kind == PHOTOMETRIC.PALETTE and self._alphas():
            alpha = self._scaled(values[..., 1:2])
            return Image.fromarray(np.dstack([self._palette()[values[..., 0]], alpha]))
        if count == 1 and self._kind == PHOTOMETRIC.PALETTE and values.max() < 256:
            image = Image.fromarray(values[..., 0].astype(np.uint8))
            image.putpalette(self._palette()[:256].tobytes())
            return image
        if count == 1 and self.bits not in (1, 2, 4, 8):
            with np.errstate(over="ignore"):  # the lowest float64 is a usual nodata
                return Image.fromarray(values[..., 0].astype(np.float32))
        if self.bits > 8 and np.array_equal(values[..., :3], values[..., :3].clip(0, 255) // 1):
            return Image.fromarray(values.clip(0, 255).astype(np.uint8))
        if values.shape[2] == 4 and not self._extras:
            return Image.fromarray(self._eight_bits(values))
        return self._grey_or_rgb(values, count)

    @_quietly()
    def _source(self) -> Any:
        """The page, or the series of pages if the file says that they are its channels."""
        page = self._page
        others = (x for x in self._tiff.pages if x.index != page.index and _is_main(x))
        if page.imagedepth == 1 and not any(_size(x.keyframe) == self.size for x in others):
            return page
        if len(series := self._tiff.series) == 1 and series[0].axes == "CYX":
            return series[0]
        raise InputError(
            f"{self._path}: is a stack of pages. Save each as a file of its own, or if they are "
            "channels, as the bands of one page."
        )

    def _samples(self) -> np.ndarray:
        """(H, W, bands)."""
        page = self._page
        source = self._source()
        if source.dtype is None or source.dtype.kind not in "buif":
            raise ValueError("its samples are not real numbers of a usual size")
        if source.nbytes > limits.DECODED_MB * 1e6:
            raise InputError(
                f"{self._path}: its bands hold more than {limits.DECODED_MB:,} MB. "
                "Cut it into tiles."
            )
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if page.compression != COMPRESSION.NONE and max(ends) > self._tiff.filehandle.size:
            raise ValueError("it is truncated")  # some decoders would fill in the rest
        values = source.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, 2) if source.axes[0] in "SC" else np.atleast_3d(values)
        if self._kind == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.NONE:
            return self._as_rgb("YCbCr", values)
        return values.view(np.uint8) if values.itemsize == 1 else values

    def _as_rgb(self, mode: str, values: np.ndarray) -> np.ndarray:
        image = Image.frombytes(mode, self.size, self._scaled(values).tobytes())
        return np.asarray(image.convert("RGB"))

    def _is_opaque(self, values: np.ndarray) -> bool:
        white = white_of(values.dtype, self.bits)
        return bool(((values > 0.9961 * white) & (values <= white)).all())

    def _alphas(self) -> list[int]:
        extras = self._extras
        return [i for i, x in enumerate(extras, self.bands - len(extras)) if x in _ALPHA]

    def _grey_or_rgb(self, values: np.ndarray, count: int) -> Image.Image:
        alphas = self._alphas()
        kept = [i for i in range(values.shape[2]) if i not in alphas][:count]
        pixels = self._eight_bits(values[..., kept] if count < values.shape[2] else values)
        layers = [Image.fromarray(pixels[..., i]) for i in range(count)]
        mode = "L" if count == 1 else "RGB"
        if not alphas or values.dtype.kind == "f":
            return Image.merge(mode, layers)
        layers.append(Image.fromarray(self._scaled(values[..., alphas[:1]])[..., 0]))
        multiplied = EXTRASAMPLE.ASSOCALPHA in self._extras
        return Image.merge(mode + ("a" if multiplied else "A"), layers).convert(mode + "A")

    @property
    def _is_inverted(self) -> bool:
        declared = "PhotometricInterpretation" in self._page.tags or self.bits <= 8
        return self._kind == PHOTOMETRIC.MINISWHITE and declared

    def _eight_bits(self, values: np.ndarray) -> np.ndarray:
        pixels = self._scaled(values)
        return 255 - pixels if self._is_inverted else pixels

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        """By their type alone. Nodata that lies within its range is a value like any other."""
        if values.dtype == np.uint16 and self.bits == 16 and self._kind not in _GREY:
            return (values >> 8).astype(np.uint8)  # as Pillow reads a 16-bit colour PNG
        white = white_of(values.dtype, self.bits)
        nodata = self.nodata
        if white == 255:
            return values
        outside = nodata is not None and not 0 <= nodata <= white
        return Samples(values, white, nodata if outside else None).eight_bits(self._path)

    def _palette(self) -> np.ndarray:
        """(colours, 3)."""
        return (self._page.colormap.T >> 8).astype(np.uint8)


def _size(page: Any) -> tuple[int, int]:
    return int(page.imagewidth), int(page.imagelength)


def _is_main(page: Any) -> bool:
    """Not a preview, a level of a pyramid or GDAL's map of valid pixels."""
    return not (page.keyframe.is_reduced or page.keyframe.is_mask)
