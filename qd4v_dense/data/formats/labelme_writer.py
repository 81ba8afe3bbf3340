"""Writes LabelMe's JSON, which lies beside each image."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from qd4v_core.prediction.writer import Encoded, Named, Writer, renamed
from qd4v_dense.data.prelabels.shapes import Dense, shapes_of
from qd4v_dense.inference.results import DetectionResult

_VERSION = "5.4.1"  # of LabelMe, whose keys these are


class LabelMe(Writer):
    key = kind = "labelme"
    image_folder = ""

    def files(self, name: str) -> list[str]:
        return [renamed(name, ".json")]

    def encode(self, named: Named, result: Dense) -> Encoded:
        document: dict[str, Any] = {
            "version": _VERSION,
            "flags": {},
            "shapes": list(self._shapes(result)),
            "imagePath": PurePosixPath(named.name).name,
            "imageData": None,
            "imageHeight": result.image.height,
            "imageWidth": result.image.width,
        }
        return Encoded([json.dumps(document, indent=2).encode()])

    def _shapes(self, result: Dense) -> Iterator[dict[str, Any]]:
        """An object's parts and keypoints share a group."""
        grouped = isinstance(result, DetectionResult) and (
            self.legend.masks or self.legend.keypoints
        )
        for number, shape in enumerate(shapes_of(result), 1):
            name = self.legend.classes[shape.label]
            parts = [(name, "polygon", ring) for ring in shape.rings]
            parts = parts or [(name, "rectangle", np.reshape(shape.box, (2, 2)))]
            if shape.keypoints is not None:
                pairs = zip(self.legend.keypoints, shape.keypoints, strict=True)
                parts += [(own, "point", point[None]) for own, point in pairs]
            for label, kind, points in parts:
                yield {
                    "label": label,
                    "points": points.tolist(),
                    "group_id": number if grouped else None,
                    "description": "",
                    "shape_type": kind,
                    "flags": {},
                    "mask": None,
                    "score": shape.score,
                }
