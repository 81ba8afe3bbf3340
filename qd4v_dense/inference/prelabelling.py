"""What the predictors of segmenters and detectors share: their results can become labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.prediction.model import Predicts
from qd4v_core.prediction.writer import Writer
from qd4v_core.progress import log
from qd4v_dense.data.formats.coco_writer import Coco
from qd4v_dense.data.formats.cvat_writer import Cvat
from qd4v_dense.data.formats.labelme_writer import LabelMe
from qd4v_dense.data.formats.voc_writer import VocBoxes, VocMasks
from qd4v_dense.data.formats.yolo_writer import Yolo
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.prelabels.destination import Destination
from qd4v_dense.data.prelabels.origin import Origin

NEEDS_THE_RUN = " An ONNX file's scale is fixed, so give that flag with its run."


class Prelabelling(Predicts):
    origin: Origin
    detects = False

    def _format_writer(self, key: str, labels: Labels | None, exact: bool = False) -> Writer:
        """A segmenter has `labels`."""
        if key == "coco":
            if self.legend.keypoints:
                log.info(
                    'CVAT reads the keypoints if the file is uploaded as "COCO Keypoints 1.0".'
                )
            return Coco(self.legend, exact)
        if key == "yolo":
            return Yolo(self.legend, self.detects)
        if key == "voc":
            return VocBoxes(self.legend) if labels is None else VocMasks(self.legend, labels)
        return LabelMe(self.legend) if key == "labelme" else Cvat(self.legend)

    def destination(self, writer: Writer, out: Path, names: Sequence[str]) -> Destination | None:
        if writer.kind is None:
            return None
        images = writer.image_folder if writer.key else None
        place = Destination(out, writer.kind, images, names, self.origin)
        place.require_same_format(self.detects)
        return place

    def metadata(self) -> dict[str, Any]:
        return {**super().metadata(), "origin": self.origin._asdict()}
