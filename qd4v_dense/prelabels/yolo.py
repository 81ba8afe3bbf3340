"""Writes Ultralytics' YOLO labels: a text file for each image, and ``data.yaml``."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import yaml

from qd4v_dense.inference.writer import Encoded, Entries, Named, Writer, renamed
from qd4v_dense.prelabels.shapes import DESCRIPTION, Dense, Shape, shapes_of
from qd4v_dense.prelabels.texts import require_text
from qd4v_dense.prelabels.tracing import joined
from qd4v_pretrain.core.errors import InputError


class Yolo(Writer):
    key, shared = "yolo", ("data.yaml", "train.txt")

    def check(self, names: Iterable[str]) -> None:
        if self.legend.masks and self.legend.keypoints:
            raise InputError(
                "A row of --format yolo has an outline or keypoints, and this run predicts both. "
                "Pass --format coco, labelme or cvat."
            )
        require_text(names, "yolo")

    def files(self, name: str) -> list[str]:
        return [renamed(name, ".txt", "labels")]

    def encode(self, named: Named, result: Dense) -> Encoded:
        size = np.array(result.image.size)
        return Encoded(["".join(_row(shape, size) for shape in shapes_of(result)).encode()])

    def finish(self, entries: Entries) -> list[Iterable[str]]:
        classes, keypoints = self.legend.classes, self.legend.keypoints
        settings: dict[str, Any] = {"train": self.shared[1], "names": dict(enumerate(classes))}
        if keypoints:
            settings["kpt_shape"] = [len(keypoints), 3]
            settings["kpt_names"] = {number: list(keypoints) for number in range(len(classes))}
        text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
        listed = (f"./{self.image_folder}/{name}\n" for name, _ in entries())
        return [[f"# {DESCRIPTION}. Ultralytics' trainer also needs a `val`.\n", text], listed]


def _row(shape: Shape, size: np.ndarray) -> str:
    def fractions(points: Any) -> list[str]:
        return [
            f"{x:.7f}".rstrip("0").rstrip(".") or "0" for x in (points / size).clip(0, 1).ravel()
        ]

    start, end = np.reshape(shape.box, (2, 2))
    words = fractions(
        joined(shape.rings) if shape.rings else np.array([(start + end) / 2, end - start])
    )
    for point in () if shape.keypoints is None else shape.keypoints:
        words += [*fractions(point), "2"]
    return f"{shape.label} {' '.join(words)}\n"
