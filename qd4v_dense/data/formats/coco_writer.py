"""Writes COCO's JSON. Images, categories and annotations are each numbered from 1."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_masks

from qd4v_core.data.decoding.frames import Size
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Encoded, Entries, Named, Writer, json_list, numbered
from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.run_lengths import rings_to_coco, to_coco
from qd4v_dense.data.prelabels.destination import Destination
from qd4v_dense.data.prelabels.shapes import DESCRIPTION, Dense, Shape, shapes_of
from qd4v_dense.inference.results import DetectionResult


class Coco(Writer):
    """Objects' masks are `exact` run lengths, for scoring, or else polygons, for correcting."""

    key = kind = "coco"
    shared = "annotations.json"

    def __init__(self, legend: Legend, exact: bool = False) -> None:
        self.legend, self.exact = legend, exact
        self._earlier: list[dict[str, Any]] = []  # the categories of the file that is extended

    def fit_into(self, place: Destination) -> dict[str, str]:
        def is_free(name: str) -> bool:
            path = place.out / name
            return place.record.is_free(name) and (not path.exists() or self.can_extend(path))

        self.shared = numbered("annotations.json", is_free)
        path = place.out / self.shared
        self._earlier = json.loads(path.read_bytes())["categories"] if path.exists() else []
        return {}

    def can_extend(self, path: Path) -> bool:
        categories = json.loads(path.read_bytes())["categories"]
        return all(x.get("keypoints", []) == list(self.legend.keypoints) for x in categories)

    def _categories(self) -> dict[str, dict[str, Any]]:
        """By name. Those of the earlier file keep their numbers."""
        names = list(self.legend.keypoints)
        skeleton = {"keypoints": names, "skeleton": []} if names else {}
        found = {category["name"]: category for category in self._earlier}
        for name in self.legend.classes:
            new = {"id": len(found) + 1, "name": name, "supercategory": "", **skeleton}
            found.setdefault(name, new)
        return found

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        """An entry's ``category_id`` counts the run's classes, so these have a ``category``."""
        document = json.loads(path.read_bytes())
        names = {category["id"]: category["name"] for category in document["categories"]}
        by_image = defaultdict(list)
        for entry in document["annotations"]:
            del entry["id"], entry["iscrowd"]
            entry["category"] = names[entry["category_id"]]
            by_image[entry.pop("image_id")].append(entry)
        for image in document["images"]:
            yield image["file_name"], [(image["width"], image["height"]), by_image[image["id"]]]

    def encode(self, named: Named, result: Dense) -> Encoded:
        return Encoded(entry=[result.image.size, list(self._annotations(result))])

    def _annotations(self, result: Dense) -> Iterator[dict[str, Any]]:
        size = result.image.size
        if not isinstance(result, DetectionResult):
            for shape in shapes_of(result):
                x0, y0, x1, y1 = shape.box
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": shape.score}
                yield {"category_id": shape.label + 1, **box, **_outline(shape, size)}
            return
        shapes = shapes_of(result) if self.legend.masks and not self.exact else None
        for index, (label, entry) in enumerate(coco_entries(result._likely, size)):
            entry.setdefault("segmentation", [])
            if shapes:
                entry.update(_outline(shapes[index], size))
            if count := len(self.legend.keypoints):  # a label's third number is its visibility
                entry.update(keypoint_scores=entry["keypoints"][2::3], num_keypoints=count)
                entry["keypoints"][2::3] = [2] * count
            yield {"category_id": label + 1, **entry}

    def finish(self, entries: Entries) -> Iterable[str]:
        categories = self._categories()

        def renumbered(entry: dict[str, Any]) -> dict[str, Any]:
            name = entry.pop("category", None) or self.legend.classes[entry["category_id"] - 1]
            return {**entry, "category_id": categories[name]["id"]}

        images = (
            {"id": number, "file_name": name, "width": width, "height": height}
            for number, (name, ((width, height), _)) in enumerate(entries(), 1)
        )
        each = ((image, x) for image, (_, (_, own)) in enumerate(entries(), 1) for x in own)
        annotations = (
            {"id": number, "image_id": image, **renumbered(entry), "iscrowd": 0}
            for number, (image, entry) in enumerate(each, 1)
        )
        lists: dict[str, Iterable[Any]] = {
            "categories": categories.values(),
            "images": images,
            "annotations": annotations,
        }
        start = f'{{"info": {json.dumps({"description": DESCRIPTION})}, "licenses": []'
        parts = (chain([f',\n"{k}": '], json_list(map(json.dumps, x))) for k, x in lists.items())
        return chain([start], *parts, ["}\n"])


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


def _outline(shape: Shape, size: tuple[int, int]) -> dict[str, Any]:
    area = int(coco_masks.area(rings_to_coco(shape.rings, size)))
    return {"segmentation": [ring.ravel().tolist() for ring in shape.rings], "area": area}
