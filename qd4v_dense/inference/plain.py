"""What ``qd4v predict`` writes for a segmenter or a detector when no format is named."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from qd4v_core.data.decoding.frames import Size
from qd4v_core.data.finding.results import CLASS_LIST, MAPPED_BACK
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Encoded, JsonList, Named, Writer, renamed
from qd4v_core.storage.ownership import encode_image
from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.run_lengths import to_coco
from qd4v_dense.data.masks.drawing import Palette, with_palette
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.inference.results import DetectionResult, SegmentationResult


class Masks(Writer):
    """They hold positions in the classes. With `map_back`, copies hold the data set's values."""

    overlays = True

    def __init__(self, legend: Legend, labels: Labels, map_back: bool) -> None:
        self.legend = legend
        self.labels = labels
        self.map_back = map_back
        self.lists_classes = list(labels.mask_values) != list(range(len(labels.classes)))

    def class_lists(self) -> dict[str, str]:
        """So that positions are never read as the data set's values."""
        if not self.lists_classes:
            return {}
        return class_list({name: position for position, name in enumerate(self.labels.classes)})

    def files(self, name: str) -> list[str]:
        folders = ["", MAPPED_BACK] if self.map_back else [""]
        return [renamed(name, ".png", folder) for folder in folders]

    def encode(self, named: Named, result: SegmentationResult) -> Encoded:
        files = [self.encode_mask(result.mask)]
        if self.map_back:
            files.append(encode_png(self.labels.as_stored(result.mask)))
        return Encoded(files)

    def encode_mask(self, mask: np.ndarray) -> bytes:
        return encode_mask(mask, self.legend.palette)


class Objects(JsonList):
    """``detections.json`` has an entry for each object."""

    shared = ("detections.json",)

    def entries_of(self, result: DetectionResult) -> Iterator[dict[str, Any]]:
        for number, entry in coco_entries(result._found, result.image.size):
            del entry["area"]
            yield {"category": self.legend.classes[number], **entry}


def coco_entries(found: Detections, size: Size) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object's class, and the rest of it under COCO's keys."""
    masks = None if found.masks is None else paste(found, size)
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True)
    for index, ((x0, y0, x1, y1), score, number) in enumerate(rows):
        box = [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)]
        # Nine digits bring a float32 back exactly.
        entry = {"bbox": box, "score": float(f"{score:.9g}"), "area": round(box[2] * box[3], 3)}
        if masks is not None:
            entry.update(segmentation=to_coco(masks[index], size), area=masks[index].area)
        if found.keypoints is not None:
            entry["keypoints"] = [round(x, 3) for x in found.keypoints[index].flatten().tolist()]
        yield number, entry


def class_list(values: Mapping[str, Any]) -> dict[str, str]:
    """The file that names each class's value in a folder of masks, with its text."""
    return {CLASS_LIST: json.dumps(values, indent=2, ensure_ascii=False) + "\n"}


def encode_mask(mask: np.ndarray, palette: Palette) -> bytes:
    return encode_png(with_palette(mask, palette))


def encode_png(image: Image.Image) -> bytes:
    tags = PngInfo()
    tags.add_text("Software", "qd4v")
    return encode_image(image, "PNG", pnginfo=tags)
