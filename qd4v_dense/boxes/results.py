"""Detected objects as JSON: a plain list, or a COCO data set that labelling tools import."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.records import Detections
from qd4v_dense.data.boxes.run_lengths import to_coco
from qd4v_pretrain.data.decoding.frames import Size
from qd4v_pretrain.data.finding.results import PREDICTED_SET

_KEYS = {"file_name", "category", "bbox", "score"}
_DESCRIPTION = "Labelled by a QD4V model"


class Listing:
    """``detections.json``: an entry for each object."""

    name = "detections.json"

    def __init__(self, classes: Sequence[str], keypoints: Sequence[str]) -> None:
        self.classes, self.keypoints, self.objects = classes, keypoints, list[str]()

    def add(self, name: str, size: Size, found: Detections) -> None:
        for number, entry in _entries(found, size):
            entry.pop("area")
            named = {"file_name": name, "category": self.classes[number]}
            self.objects.append(json.dumps({**named, **entry}))

    def text(self) -> str:
        return _lines(self.objects) + "\n"

    @staticmethod
    def is_one(path: Path) -> bool:
        """For the first release's results, which it kept no record of."""
        try:
            entries = json.loads(path.read_bytes())
            return isinstance(entries, list) and all(set(entry) == _KEYS for entry in entries)
        except (OSError, ValueError, TypeError):
            return False


class CocoListing(Listing):
    """Images, categories and annotations are each numbered from 1."""

    name = PREDICTED_SET

    def __init__(self, classes: Sequence[str], keypoints: Sequence[str]) -> None:
        super().__init__(classes, keypoints)
        self.images: list[str] = []

    def add(self, name: str, size: Size, found: Detections) -> None:
        image = {"id": len(self.images) + 1, "file_name": name, "width": size[0], "height": size[1]}
        self.images.append(json.dumps(image))
        for number, entry in _entries(found, size):
            ids = {"id": len(self.objects) + 1, "image_id": image["id"], "category_id": number + 1}
            if self.keypoints:  # a label's third number is its visibility
                entry["keypoint_scores"] = entry["keypoints"][2::3]
                entry["keypoints"][2::3] = [2] * len(self.keypoints)
                entry["num_keypoints"] = len(self.keypoints)
            self.objects.append(json.dumps({**ids, **entry, "iscrowd": 0}))

    def text(self) -> str:
        skeleton = {"keypoints": list(self.keypoints), "skeleton": []} if self.keypoints else {}
        categories = [
            json.dumps({"id": number, "name": name, "supercategory": "", **skeleton})
            for number, name in enumerate(self.classes, 1)
        ]
        return (
            f'{{"info": {json.dumps({"description": _DESCRIPTION})}, "licenses": [],\n'
            f'"categories": {_lines(categories)},\n"images": {_lines(self.images)},\n'
            f'"annotations": {_lines(self.objects)}}}\n'
        )

    @staticmethod
    def is_one(path: Path) -> bool:
        return False


def _entries(found: Detections, size: Size) -> Iterator[tuple[int, dict[str, Any]]]:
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


def _lines(items: Sequence[str]) -> str:
    return "[\n" + ",\n".join(items) + "\n]"
