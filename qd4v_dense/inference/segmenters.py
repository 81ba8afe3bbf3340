"""What a segmenter's predictor does with its masks, whether a run or an ONNX file gives them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from qd4v_core.data.decoding.bands import Bands, bands_in
from qd4v_core.errors import InputError
from qd4v_core.exporting.runtime import ExportedFile
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Request, Writer
from qd4v_core.progress import without_bars
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.prelabels.destination import takes_labels
from qd4v_dense.data.prelabels.masks import Masks
from qd4v_dense.data.prelabels.origin import Origin
from qd4v_dense.data.sizing import Sizing
from qd4v_dense.inference.prelabelling import NEEDS_THE_RUN, Prelabelling
from qd4v_dense.inference.results import SegmentationResult
from qd4v_dense.pixels.probabilities import confidence_of
from qd4v_dense.pixels.tiles import Segmented

_UNLIKE = 1.5  # times the usual training image's side, either way


class Segmenting(Prelabelling):
    """Images are seen as `sizing` says or, in a run that records none, at most at `max_side`.

    A result does not hold every class's probabilities, which would fill the memory with a long
    list of images. Only the latest image's are kept, and others are computed again when asked for.
    """

    result = SegmentationResult

    def __init__(
        self,
        labels: Labels,
        bands: Bands | None,
        origin: Origin,
        sizing: Sizing | None,
        max_side: int | None,
    ) -> None:
        self.legend = Legend(list(labels.classes), list(labels.palette))
        self.labels = labels
        self.bands = bands
        self.origin = origin
        self.sizing = sizing
        self.max_side = max_side
        self._latest: tuple[Image.Image, torch.Tensor | None] | None = None

    def segment(
        self, images: Sequence[Image.Image], keep_probabilities: bool = False
    ) -> Iterable[Segmented]:
        """Unless they are to be kept, a large image's probabilities may be left out."""
        raise NotImplementedError

    def __call__(self, images: Sequence[Image.Image]) -> list[SegmentationResult]:
        results = []
        for image, found in zip(images, self.segment(images), strict=True):
            self._latest = (image, found.probabilities)
            maps = (found.masks[-1].cpu().numpy(), found.confidence.cpu().numpy())
            remark = self._remark(max(image.size))
            results.append(
                SegmentationResult(image, self.legend, *maps, self._probabilities, _remark=remark)
            )
        return results

    def _probabilities(self, image: Image.Image) -> np.ndarray:
        latest = self._latest
        kept = latest[1] if latest and latest[0] is image else None
        if kept is None:
            with without_bars():
                (found,) = self.segment([image], keep_probabilities=True)
            kept = found.probabilities
        assert kept is not None
        return kept.cpu().numpy()

    def _remark(self, side: int) -> str:
        """What was done with an image whose longer side is unlike the training images'."""
        sizing = self.sizing
        if sizing is None:
            if self.max_side is None or side <= self.max_side:
                return ""
            return (
                f"were shrunk to {self.max_side} pixels, as this run does not record the scale "
                "that it learnt. Train it again to predict them in tiles."
            )
        if 1 / _UNLIKE < side / sizing.usual_side < _UNLIKE:
            return ""
        unlike = f"are far from the training images' {sizing.usual_side} pixels in size, and were"
        if sizing.whole_scenes:
            return (
                f"{unlike} resized to {sizing.seen_side} as whole scenes. If they are mosaics or "
                "crops at the training images' scale, pass --no-whole-scenes."
            )
        return (
            f"{unlike} predicted at the scale that was learnt, as mosaics or crops. If they show "
            "whole scenes at another resolution, pass --whole-scenes."
        )

    def writer(self, request: Request) -> Writer:
        if request.format is not None:
            return self._format_writer(request.format, self.labels)
        return Masks(self.legend, self.labels, request.map_back, takes_labels(request.out))

    def metadata(self) -> dict[str, Any]:
        return {
            **super().metadata(),
            "palette": list(self.labels.palette),
            "mask_values": list(self.labels.mask_values),
            "ignore_index": self.labels.ignore_index,
            "sizing": self.sizing and self.sizing._asdict(),
            "max_side": self.max_side,
        }


class OnnxSegmenter(Segmenting):
    def __init__(self, file: ExportedFile, flags: Mapping[str, Any]) -> None:
        self.file = file
        stored = file.metadata
        classes = stored["classes"]
        values = stored["mask_values"] or list(range(len(classes)))
        labels = Labels(classes, stored["palette"], values, stored["ignore_index"])
        sizing = stored["sizing"] and Sizing(**stored["sizing"])
        origin = Origin.read(stored["origin"])
        super().__init__(labels, bands_in(stored), origin, sizing, stored["max_side"])

    def segment(
        self, images: Sequence[Image.Image], keep_probabilities: bool = False
    ) -> Iterator[Segmented]:
        for outputs in map(self.file, images):
            masks = torch.from_numpy(outputs["mask"])
            probabilities = torch.from_numpy(outputs["probabilities"][0])
            yield Segmented(masks, confidence_of(masks[0], probabilities), probabilities)

    def _remark(self, side: int) -> str:
        remark = super()._remark(side)
        return remark + NEEDS_THE_RUN if remark and self.sizing else remark

    def writer(self, request: Request) -> Writer:
        writer = super().writer(request)
        if self.file.metadata["mask_values"] is not None:
            return writer
        if request.map_back:
            raise InputError(
                f"{self.file.path} does not record the values of its data set's masks, which "
                "--map-back needs. Export its run again."
            )
        if isinstance(writer, Masks):
            writer.lists_classes = True
        return writer
