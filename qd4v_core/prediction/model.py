"""A trained run as a function of images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

import numpy as np
import torch
from PIL import Image

from qd4v_core.data.decoding.bands import (
    Bands,
    as_settings,
    for_eight_bits,
    numbers_of,
    range_of,
    renumbered,
    take_bands,
)
from qd4v_core.data.decoding.images import as_rgb, read_image, rgb_of
from qd4v_core.data.decoding.samples import Samples, white_of
from qd4v_core.errors import InputError, some
from qd4v_core.prediction.results import Legend, Result
from qd4v_core.prediction.writer import JsonList, Place, Request, Writer
from qd4v_core.progress import without_bars
from qd4v_core.shrinking import Shrinking

R = TypeVar("R", bound=Result)
ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

_DECODED_AT_ONCE = 32  # images of a list


class Predicts:
    """What each task supplies: a `legend`, and results when it is called. Threads share one.

    `bands` are those that the run was trained on, with its range. The class `result` draws the
    frames of a video.
    """

    legend: Legend
    bands: Bands | None = None
    result: type[Result] = Result

    def __call__(self, images: Sequence[Image.Image]) -> Sequence[Any]:
        raise NotImplementedError

    def batch_size(self, size: tuple[int, int]) -> int:
        """How many images of this width and height it pays to give it together."""
        return 1

    def writer(self, request: Request) -> Writer:
        return JsonList(self.legend)

    def destination(self, writer: Writer, out: Path, names: Sequence[str]) -> Place | None:
        """The data set that `out` belongs to, if the `writer` writes labels."""
        return None

    def metadata(self) -> dict[str, Any]:
        """What an ONNX file needs, beside its graph, to give the same results. It is plain data."""
        return {"classes": list(self.legend.classes), **as_settings(self.bands)}


class Model(Generic[R]):
    """What `qd4v.load` gives. Call it with a path, a PIL image or an RGB array, or with a list."""

    def __init__(
        self, predictor: Predicts, bands: Bands | None = None, eight_bits: bool = False
    ) -> None:
        """With `eight_bits`, it is known to have learnt from no deeper image."""
        self._predictor = predictor
        self._bands = renumbered(predictor.bands, bands)
        if eight_bits:
            self._bands = for_eight_bits(self._bands)
        self._batches = Shrinking()

    def __repr__(self) -> str:
        return f"<Model that gives a {self._predictor.result.__name__} of {some(self.classes, 6)}>"

    @property
    def classes(self) -> list[str]:
        """The names that masks and labels are positions in. A regressor's are its targets'."""
        return list(self._predictor.legend.classes)

    @property
    def keypoint_names(self) -> list[str]:
        return list(self._predictor.legend.keypoints)

    @property
    def threshold(self) -> float:
        """The least score that `plot` draws: a detector's `min_score`, or that of its best F1."""
        return self._predictor.legend.threshold

    @overload
    def __call__(self, images: ImageLike) -> R: ...

    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[R]: ...

    def __call__(self, images: Any) -> Any:
        several = isinstance(images, list | tuple)
        given = images if several else [images]
        results = []
        with without_bars():
            for start in range(0, len(given), _DECODED_AT_ONCE):
                batch = given[start : start + _DECODED_AT_ONCE]
                results += self._predict([self._read(x) for x in batch])
        return results if several else results[0]

    def _predict(self, images: Sequence[Image.Image]) -> list[R]:
        return [x for results in self._batches.map(self._predictor, images) for x in results]

    def _read(self, image: Any) -> Image.Image:
        if isinstance(image, str | os.PathLike):
            return read_image(os.fspath(image), self._bands)
        if isinstance(image, torch.Tensor):
            image = image.numpy(force=True)
        if isinstance(image, np.ndarray):
            return _from_array(image, self._bands)
        if not isinstance(image, Image.Image):
            raise InputError(
                f"The model was given a {type(image).__name__}. Pass a path, a PIL image, a NumPy "
                "array of RGB bytes (height, width, 3), or a list of those."
            )
        if not (image.width and image.height):
            raise InputError("The image has no pixels. Check the crop that made it.")
        if range_of(self._bands) and (path := _untouched_file(image)):
            return read_image(path, self._bands)
        try:
            return as_rgb(image, "The image", self._bands)
        except (OSError, ValueError) as error:  # Pillow decodes a file only when it is needed
            raise InputError(f"The image cannot be read ({error}). Open it again.") from None


def _untouched_file(image: Any) -> str | None:
    """That of a TIFF which is only opened so far. Pillow would lose its nodata and deep colours."""
    unread = image.format == "TIFF" and image.tile and getattr(image, "n_frames", 1) == 1
    return image.filename if unread else None


def _from_array(values: np.ndarray, bands: Bands | None) -> Image.Image:
    numbers = numbers_of(bands)
    value_range = range_of(bands)
    deep = value_range is not None and values.dtype.kind in "uif" and values.itemsize > 1
    shape = values.shape
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or not values.size or (values.shape[2] not in (1, 3) and numbers is None):
        remedy = "Check the crop that made it."
        if values.size:
            remedy = "For RGBA, pass Image.fromarray(array)."
        if len(shape) == 4:
            remedy = "For a batch, pass list(array)."
        elif len(shape) == 3 and shape[0] == 3 and shape[2] > 4:
            remedy = "The channels come last: pass array.transpose(1, 2, 0)."
        raise InputError(f"The array's shape is {shape}, not (height, width, 3) for RGB. {remedy}")
    if values.dtype != np.uint8 and not deep:
        raise InputError(
            f"The array's dtype is {values.dtype}, not uint8. Scale it to the range 0 to 255, "
            "round it, and pass array.astype('uint8')."
        )
    if numbers is not None:
        values = take_bands("The array", values, numbers)
    if deep:
        values = Samples(values, white_of(values.dtype)).eight_bits("The array", value_range)
    return rgb_of(values)
