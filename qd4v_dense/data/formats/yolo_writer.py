"""Writes Ultralytics' YOLO labels: a text file for each image, and ``data.yaml``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import yaml

from qd4v_core.data.finding.results import is_unedited
from qd4v_core.errors import InputError, some
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Encoded, Named, Writer, renamed
from qd4v_core.progress import quietly
from qd4v_dense.data.formats.yolo_settings import Skeleton, read_settings
from qd4v_dense.data.prelabels.destination import Destination
from qd4v_dense.data.prelabels.shapes import (
    DESCRIPTION,
    Dense,
    Shape,
    background_of,
    require_text,
    shapes_of,
)
from qd4v_dense.data.prelabels.tracing import joined

_SETTINGS, _LABELS = "data.yaml", "labels"


class Yolo(Writer):
    """A class has the number that the folder gives it, or else the one that it was trained with."""

    key = kind = "yolo"

    def __init__(self, legend: Legend, detects: bool) -> None:
        self.legend = legend
        skipped = None if detects else background_of(legend.classes)
        self._drawn = [name for index, name in enumerate(legend.classes) if index != skipped]
        self._numbers: dict[str, int] = {}
        self._columns = 3

    def check(self, names: Sequence[str]) -> None:
        if self.legend.masks and self.legend.keypoints:
            raise InputError(
                "A row of --format yolo has an outline or keypoints, and this run predicts both. "
                "Pass --format coco, labelme or cvat."
            )
        require_text(names, "yolo")

    def fit_into(self, place: Destination) -> dict[str, str]:
        files = place.label_files()
        names, skeleton = _settings_of(place)
        if names is not None:
            self._take_skeleton(place, skeleton)
            may_extend = place.record.owns(_SETTINGS)
        elif files and all(map(is_unedited, files)):  # of a job that was stopped before data.yaml
            names, may_extend = dict(enumerate(self.legend.classes)), True
        elif files:
            names, may_extend = _by_themselves(self._drawn), False
        else:
            names, may_extend = place.origin.numbering or _by_themselves(self._drawn), True
        lacking = [name for name in self._drawn if name not in names.values()]
        if lacking and not may_extend:
            raise InputError(
                f"The labels in {place.home} have no number for the run's {some(lacking)}. Name "
                "every class in their data.yaml or classes.txt first, or choose another --out."
            )
        names = {**names, **dict(enumerate(lacking, max(names, default=-1) + 1))}
        self._numbers = {name: number for number, name in sorted(names.items(), reverse=True)}
        if may_extend and (lacking or not place.record.owns(_SETTINGS)):
            return {_SETTINGS: self._settings(names)}
        return {}

    def _take_skeleton(self, place: Destination, skeleton: Skeleton | None) -> None:
        ours = list(self.legend.keypoints)
        theirs = [] if skeleton is None else list(skeleton.pose(0, []).names)
        are_named = skeleton is not None and bool(skeleton.names)
        if len(ours) != len(theirs) or (are_named and ours != theirs):
            raise InputError(
                f"The keypoints of the labels in {place.home} are {some(theirs) or 'none'}, and "
                f"the run's are {some(ours) or 'none'}. Choose another --out."
            )
        self._columns = 3 if skeleton is None else skeleton.columns

    def _settings(self, names: Mapping[int, str]) -> str:
        settings: dict[str, Any] = {"train": self.image_folder, "names": dict(names)}
        if keypoints := self.legend.keypoints:
            settings["kpt_shape"] = [len(keypoints), self._columns]
            settings["kpt_names"] = {number: list(keypoints) for number in names}
        text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
        return f"# {DESCRIPTION}. Ultralytics' trainer also needs a `val`.\n{text}"

    def files(self, name: str) -> list[str]:
        return [renamed(name, ".txt", _LABELS)]

    def encode(self, named: Named, result: Dense) -> Encoded:
        size = np.array(result.image.size)
        return Encoded(["".join(self._row(shape, size) for shape in shapes_of(result)).encode()])

    def _row(self, shape: Shape, size: np.ndarray) -> str:
        def fractions(points: Any) -> list[str]:
            values = (points / size).clip(0, 1).ravel()
            return [f"{x:.7f}".rstrip("0").rstrip(".") or "0" for x in values]

        start, end = np.reshape(shape.box, (2, 2))
        words = fractions(
            joined(shape.rings) if shape.rings else np.array([(start + end) / 2, end - start])
        )
        for point in () if shape.keypoints is None else shape.keypoints:
            words += fractions(point)
            if self._columns == 3:
                words.append("2")  # visible
        return f"{self._numbers[self.legend.classes[shape.label]]} {' '.join(words)}\n"


def _settings_of(place: Destination) -> tuple[Mapping[int, str] | None, Skeleton | None]:
    """Those that training would read the folder's labels with."""
    folder, has_labels = place.out / _LABELS, bool(place.label_files())
    for tree in place.trees_with_class_lists(has_labels):
        # A new round gets a data.yaml of its own, so that a labelling tool can import it.
        if has_labels or tree is place.tree:
            with quietly():
                settings = read_settings(tree, [folder])
            if settings.names[folder] is not None:
                return settings.names[folder], settings.skeleton
    return None, None


def _by_themselves(names: Sequence[str]) -> dict[int, str]:
    """Classes that nothing named are called by their numbers."""
    if not all(name.isdecimal() and name == str(int(name)) and len(name) < 5 for name in names):
        return {}
    return {number: str(number) for number in range(max(map(int, names), default=-1) + 1)}
