"""Generated darts with exact outlines and keypoints, as a COCO data set."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

CLASSES = {"red": (220, 50, 40), "blue": (40, 80, 220)}
KEYPOINTS = ["tip", "left_fin", "right_fin"]
_CORNERS = np.array([1, -0.8 - 0.7j, -0.8 + 0.7j])


def write_darts(root: Path, counts: Mapping[str, int], size: tuple[int, int]) -> None:
    """``images/<split>`` and ``annotations/instances_<split>.json``. Each image has two darts."""
    generator = np.random.default_rng(0)
    categories = [{"id": i, "name": x, "keypoints": KEYPOINTS} for i, x in enumerate(CLASSES, 1)]
    (root / "annotations").mkdir(parents=True)
    for split, count in counts.items():
        (root / "images" / split).mkdir(parents=True)
        images, annotations = [], list[Any]()
        for index in range(count):
            image = Image.fromarray(generator.integers(90, 140, (*size[::-1], 3), dtype=np.uint8))
            for half, number in enumerate(generator.permutation(2).tolist()):
                reach = min(size[0] / 4, size[1] / 2) * generator.uniform(0.6, 0.85)
                centre = size[0] * (0.25 + half / 2) + 1j * size[1] * generator.uniform(0.45, 0.55)
                corners = centre + reach * np.exp(1j * generator.uniform(-0.5, 0.5)) * _CORNERS
                points = np.c_[corners.real, corners.imag].round(1)
                ImageDraw.Draw(image).polygon(points.ravel().tolist(), [*CLASSES.values()][number])
                ids = {"id": len(annotations) + 1, "image_id": index, "category_id": number + 1}
                annotations.append({**ids, **_labels(points), "area": round(1.26 * reach**2, 1)})
            name = f"{split}_{index}.png"
            image.save(root / "images" / split / name)
            images.append({"id": index, "file_name": name, "width": size[0], "height": size[1]})
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def _labels(points: np.ndarray) -> dict[str, Any]:
    return {
        "bbox": np.r_[points.min(axis=0), np.ptp(points, axis=0)].round(1).tolist(),
        "segmentation": [points.ravel().tolist()],
        "keypoints": [x for point in points.tolist() for x in (*point, 2)],
        "num_keypoints": len(points),
        "iscrowd": 0,
    }
