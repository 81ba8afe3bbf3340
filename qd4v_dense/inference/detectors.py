"""What a detector's predictor does with its objects, whether a run or an ONNX file gives them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from qd4v_core.data.decoding.bands import Bands, bands_in
from qd4v_core.exporting.runtime import ExportedFile, Outputs
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import JsonList, Request, Writer
from qd4v_core.progress import log
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.formats.coco_writer import coco_entries
from qd4v_dense.data.prelabels.origin import Origin
from qd4v_dense.inference.prelabelling import NEEDS_THE_RUN, Prelabelling
from qd4v_dense.inference.results import DetectionResult

_FINEST_MASK = 512  # cells on a side


class Limits(NamedTuple):
    """An image with a side over `tiled_above` is cut into tiles, and one over `shrunk_above` is
    much shrunk. Others get at most `most_objects`. 0 is no limit.
    """

    most_objects: int = 0
    tiled_above: int = 0
    shrunk_above: int = 0


class Objects(JsonList):
    """``detections.json`` has an entry for each object."""

    shared = "detections.json"

    def entries_of(self, result: DetectionResult) -> Iterator[dict[str, Any]]:
        for number, entry in coco_entries(result._found, result.image.size):
            del entry["area"]
            yield {"category": self.legend.classes[number], **entry}


class Detecting(Prelabelling):
    """The `legend` that it is made with has the score of the best F1 as its threshold. With no
    ``min_score`` among the `flags`, it gives every box that AP counts.
    """

    result = DetectionResult
    detects = True

    def __init__(
        self,
        legend: Legend,
        bands: Bands | None,
        origin: Origin,
        limits: Limits,
        flags: Mapping[str, Any],
    ) -> None:
        self.legend = legend
        self.bands = bands
        self.origin = origin
        self.limits = limits
        self.best = legend.threshold
        self.tile = flags.get("tile")
        self.min_score = flags.get("min_score")
        if self.min_score is not None:
            self.legend = legend._replace(threshold=self.min_score)

    def detect(self, images: Sequence[Image.Image]) -> Iterable[Detections]:
        raise NotImplementedError

    def __call__(self, images: Sequence[Image.Image]) -> list[DetectionResult]:
        results = []
        for image, found in zip(images, self.detect(images), strict=True):
            kept = found.select(found.scores >= (self.min_score or 0))
            remark = self._remark(max(image.size), kept)
            results.append(DetectionResult(image, self.legend, kept, _remark=remark))
        return results

    def _remark(self, side: int, found: Detections) -> str:
        limits = self.limits
        if side > limits.tiled_above > 0:
            if self.tile is not None:
                return ""
            return "are large, and were predicted in tiles. --tile 0 shrinks them instead."
        if int((found.scores >= self.best).sum()) >= limits.most_objects > 0:
            return (
                f"have as many boxes as the detector gives for one, {limits.most_objects}, so some "
                "may be missing. Pass --tile, or train with a higher TEST.DETECTIONS_PER_IMAGE."
            )
        if side > limits.shrunk_above > 0:
            return (
                "are much larger than the training images, and were resized as whole scenes. If "
                "they are mosaics at the training images' scale, pass --no-whole-scenes."
            )
        return ""

    def writer(self, request: Request) -> Writer:
        if self.min_score is None:
            best = f"a score of {self.best:.2f}, which gave the best F1 on the held-out images"
            if request.format is None:
                log.info(f"Writing every box that AP counts, and drawing those from {best}.")
            else:
                log.info(f"Writing the boxes from {best}. --min-score sets another.")
        if request.format is None:
            return Objects(self.legend)
        return self._format_writer(request.format, None, exact=self.min_score == 0)

    def metadata(self) -> dict[str, Any]:
        metadata = {**super().metadata(), "threshold": self.best, "limits": self.limits._asdict()}
        if self.legend.keypoints:
            metadata["keypoints"] = list(self.legend.keypoints)
        return metadata


class OnnxDetector(Detecting):
    def __init__(self, file: ExportedFile, flags: Mapping[str, Any]) -> None:
        self.file = file
        stored = file.metadata
        legend = Legend(
            stored["classes"],
            keypoints=stored.get("keypoints", []),
            masks=bool({"masks", "box_masks"} & set(file.outputs)),
            threshold=float(stored["threshold"]),
        )
        origin = Origin.read(stored["origin"])
        super().__init__(legend, bands_in(stored), origin, Limits(**stored["limits"]), flags)

    def detect(self, images: Sequence[Image.Image]) -> Iterator[Detections]:
        return (detections_of(self.file(image)) for image in images)

    def _remark(self, side: int, found: Detections) -> str:
        remark = super()._remark(side, found)
        return remark and remark + NEEDS_THE_RUN


def detections_of(outputs: Outputs) -> Detections:
    """Of a detector's graph."""
    masks = outputs.get("box_masks")
    if masks is None and "masks" in outputs:
        masks = _over_boxes(outputs["masks"], outputs["boxes"])
    arrays = (
        outputs["boxes"],
        outputs["scores"],
        outputs["labels"],
        masks,
        outputs.get("keypoints"),
    )
    fields: Any = (None if x is None else torch.from_numpy(x) for x in arrays)
    return Detections(*fields)


def _over_boxes(masks: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """A graph of format 1 may give masks only at the image's size. With two cells or more for each
    pixel of a box, pasting gives them back as they were.
    """
    longest = (boxes[:, 2:] - boxes[:, :2]).max(initial=1)
    side = min(2 * int(longest) + 2, _FINEST_MASK)
    centres = (np.arange(side) + 0.5) / side
    cells = np.zeros((len(masks), side, side), np.uint8)
    for index, (x0, y0, x1, y1) in enumerate(boxes):
        rows = (y0 + centres * (y1 - y0)).astype(int).clip(0, masks.shape[1] - 1)
        columns = (x0 + centres * (x1 - x0)).astype(int).clip(0, masks.shape[2] - 1)
        cells[index][masks[index][np.ix_(rows, columns)]] = 255
    return cells
