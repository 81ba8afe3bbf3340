"""What ``qd4v predict`` writes for a segmenter or a detector when no format is named."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from qd4v_core.data.decoding.frames import Size
from qd4v_core.data.decoding.images import open_image
from qd4v_core.data.finding.results import CLASS_LIST, MAPPED_BACK, OVERLAYS
from qd4v_core.prediction.writer import Encoded, Entries, Named, Writer, json_list, renamed
from qd4v_core.storage.ownership import encode_image
from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.run_lengths import to_coco
from qd4v_dense.data.masks.drawing import Palette, with_palette
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.inference.results import DetectionResult, Legend, SegmentationResult

_TAGS = {"Software": "qd4v"}
_QUALITY = 90
_FIRST_KEYS = {"file_name", "category", "bbox", "score"}


class Masks(Writer):
    """They hold positions in the classes. With `map_back`, copies hold the data set's values."""

    overlays = True

    def __init__(self, legend: Legend, labels: Labels, map_back: bool) -> None:
        self.legend, self.labels, self.map_back = legend, labels, map_back

    def class_lists(self) -> dict[str, str]:
        """So that positions are never read as the data set's values."""
        positions = range(len(self.labels.classes))
        if list(self.labels.mask_values) == list(positions):
            return {}
        return class_list(dict(zip(self.labels.classes, positions, strict=True)))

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

    def is_unedited(self, path: Path, out: Path, name: str, image: Path) -> bool:
        if path.suffix == ".png":
            return _is_predicted_mask(path)
        with open_image(path) as drawn, open_image(mask := out / self.files(name)[0]) as own:
            return drawn.size == own.size and _is_predicted_mask(mask) and _is_overlay(path)


class Objects(Writer):
    """``detections.json`` has an entry for each object."""

    shared, overlays = ("detections.json",), True

    def encode(self, named: Named, result: DetectionResult) -> Encoded:
        when = {} if named.frame is None else {"frame": named.frame, "seconds": named.seconds}
        entries = []
        for number, entry in coco_entries(result._found, result.image.size):
            del entry["area"]
            category = self.legend.classes[number]
            entries.append({"file_name": named.name, **when, "category": category, **entry})
        return Encoded(entry=entries)

    def finish(self, entries: Entries) -> list[Iterable[str]]:
        return [chain(json_list(json.dumps(x) for _, own in entries() for x in own), ["\n"])]

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        with path.open(encoding="utf-8") as file:
            for line in (line for line in file if line.startswith("{")):
                entry = json.loads(line.rstrip(",\n"))
                yield entry["file_name"], [entry]

    def is_familiar(self, path: Path) -> bool:
        try:
            entries = json.loads(path.read_bytes()) if path.suffix == ".json" else None
            return isinstance(entries, list) and all(set(x) == _FIRST_KEYS for x in entries)
        except (OSError, ValueError, TypeError):
            return False

    def is_unedited(self, path: Path, out: Path, name: str, image: Path) -> bool:
        with open_image(path) as drawn, open_image(image) as own:
            alike = sorted(drawn.size) == sorted(own.size)  # the image may be stored on its side
        return alike and _is_overlay(path) and self.is_familiar(out / self.shared[0])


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


def overlay_name(name: str) -> str:
    return renamed(name, ".jpg", OVERLAYS)


def encode_overlay(image: Image.Image) -> bytes:
    return encode_image(image, "JPEG", quality=_QUALITY)


def encode_mask(mask: np.ndarray, palette: Palette) -> bytes:
    return encode_png(with_palette(mask, palette))


def encode_png(image: Image.Image) -> bytes:
    tags = PngInfo()
    for key, value in _TAGS.items():
        tags.add_text(key, value)
    return encode_image(image, "PNG", pnginfo=tags)


def _is_predicted_mask(path: Path) -> bool:
    """An image editor drops the tag, or adds others beside it."""
    with open_image(path) as image:
        return image.info == _TAGS


def _is_overlay(path: Path) -> bool:
    """With no metadata, and at our quality. A camera's or an editor's file differs in one."""
    sample = encode_overlay(Image.new("RGB", (8, 8)))
    with open_image(path) as found, Image.open(io.BytesIO(sample)) as ours:
        keys = ("format", "info", "quantization")
        return all(getattr(found, key, None) == getattr(ours, key) for key in keys)
