"""Reads a data set with Datumaro or LabelMe, and prints each image's shapes as JSON.

A shape is its class and then a box, a point, or the run lengths of its mask.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks


def packed(mask: np.ndarray) -> dict[str, Any]:
    found: Any = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {**found, "counts": found["counts"].decode()}


def by_labelme(folder: Path) -> Iterator[tuple[str, list[Any]]]:
    import labelme

    for path in folder.glob("*.json"):
        file, shapes = labelme.LabelFile(str(path)), []
        size = labelme.utils.img_data_to_arr(file.image_data).shape
        for x in file.shapes:
            outlined = x["shape_type"] == "polygon"
            own = packed(labelme.utils.shape_to_mask(size, x["points"])) if outlined else None
            shapes.append([x["label"], own or np.ravel(x["points"]).tolist()])
        yield path.stem, shapes


def by_datumaro(folder: Path, key: str) -> Iterator[tuple[str, list[Any]]]:
    import datumaro

    masks = (folder / "SegmentationClass").is_dir()
    options = {"coordinate_mode": "voc-one-based"} if key == "voc" and not masks else {}
    data = datumaro.Dataset.import_from(str(folder), key + "_segmentation" * masks, **options)
    names = data.categories()[datumaro.AnnotationType.label]
    for item in data:
        shapes = []
        for x in item.annotations:
            own = packed(x.image) if masks else list(x.points)
            if isinstance(x, datumaro.Polygon):
                own = packed(
                    coco_masks.decode(coco_masks.frPyObjects([own], *item.media.size))[..., 0]
                )
            shapes.append([names[x.label].name, own])
        yield item.id, shapes


if __name__ == "__main__":
    key, folder = sys.argv[1], Path(sys.argv[2])
    print(json.dumps(dict(by_labelme(folder) if key == "labelme" else by_datumaro(folder, key))))
