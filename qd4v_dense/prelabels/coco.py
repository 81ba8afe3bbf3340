"""Writes COCO's JSON. Images, categories and annotations are each numbered from 1."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pycocotools import mask as coco_masks

from qd4v_dense.data.boxes.run_lengths import rings_to_coco
from qd4v_dense.inference.plain import coco_entries
from qd4v_dense.inference.results import DetectionResult, Legend
from qd4v_dense.inference.writer import Encoded, Entries, Named, Writer, json_list
from qd4v_dense.prelabels.shapes import DESCRIPTION, Dense, Shape, shapes_of


class Coco(Writer):
    """Objects' masks are `exact` run lengths, for scoring, or else polygons, for correcting."""

    key, shared = "coco", ("annotations.json",)

    def __init__(self, legend: Legend, exact: bool = False) -> None:
        self.legend, self.exact = legend, exact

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
        for index, (label, entry) in enumerate(coco_entries(result._found, size)):
            entry.setdefault("segmentation", [])
            if shapes:
                entry.update(_outline(shapes[index], size))
            if count := len(self.legend.keypoints):  # a label's third number is its visibility
                entry.update(keypoint_scores=entry["keypoints"][2::3], num_keypoints=count)
                entry["keypoints"][2::3] = [2] * count
            yield {"category_id": label + 1, **entry}

    def finish(self, entries: Entries) -> list[Iterable[str]]:
        names = list(self.legend.keypoints)
        skeleton = {"keypoints": names, "skeleton": []} if names else {}
        categories = (
            {"id": number, "name": name, "supercategory": "", **skeleton}
            for number, name in enumerate(self.legend.classes, 1)
        )
        images = (
            {"id": number, "file_name": name, "width": width, "height": height}
            for number, (name, ((width, height), _)) in enumerate(entries(), 1)
        )
        each = ((image, x) for image, (_, (_, own)) in enumerate(entries(), 1) for x in own)
        annotations = (
            {"id": number, "image_id": image, **entry, "iscrowd": 0}
            for number, (image, entry) in enumerate(each, 1)
        )
        lists = {"categories": categories, "images": images, "annotations": annotations}
        start = f'{{"info": {json.dumps({"description": DESCRIPTION})}, "licenses": []'
        parts = (chain([f',\n"{k}": '], json_list(map(json.dumps, x))) for k, x in lists.items())
        return [chain([start], *parts, ["}\n"])]


def _outline(shape: Shape, size: tuple[int, int]) -> dict[str, Any]:
    area = int(coco_masks.area(rings_to_coco(shape.rings, size)))
    return {"segmentation": [ring.ravel().tolist() for ring in shape.rings], "area": area}
