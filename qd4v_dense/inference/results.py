"""What a loaded model gives for one image."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from qd4v_dense.boxes.drawing import draw_caption, draw_detections
from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.masks.drawing import Palette
from qd4v_dense.data.masks.overlays import overlay
from qd4v_dense.inference.object_masks import ObjectMasks, whole_masks

Marks = Mapping[str, np.ndarray]  # all that is drawn on an image, which a video's log keeps


class Legend(NamedTuple):
    """What a model's numbers stand for. A detector's boxes are drawn from `threshold` on."""

    classes: list[str]
    palette: Palette = ()
    keypoints: Sequence[str] = ()
    masks: bool = False  # whether each object has one
    threshold: float = 0


@dataclass(frozen=True, eq=False)
class Result:
    """`image` is the upright RGB image that the model saw."""

    image: Image.Image = field(repr=False)
    _legend: Legend = field(repr=False)

    def plot(self) -> Image.Image:
        """A copy of the image, with the result drawn on it."""
        return draw(self.image, self._marks(), self._legend)

    def _marks(self) -> Marks:
        raise NotImplementedError

    def _remarks(self) -> list[str]:
        """For ``qd4v predict`` to say, each after the number of images that it is true of."""
        return []


@dataclass(frozen=True, eq=False)
class SegmentationResult(Result):
    """Both are (H, W). `mask` has positions in the model's `classes` as uint8, and `confidence`
    each pixel's probability of that class as float32.
    """

    mask: np.ndarray
    confidence: np.ndarray
    _probabilities_of: Callable[[Image.Image], np.ndarray] | None = field(default=None, repr=False)
    _remark: str = field(default="", repr=False)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Of every class, (classes, H, W) as float32. They take no memory until asked for."""
        assert self._probabilities_of is not None
        return self._probabilities_of(self.image)

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the probabilities, and not the model that would give them."""
        return {**vars(self), "probabilities": self.probabilities, "_probabilities_of": None}

    def _remarks(self) -> list[str]:
        return [self._remark] if self._remark else []

    def _marks(self) -> Marks:
        return {"mask": self.mask}


@dataclass(frozen=True, eq=False)
class DetectionResult(Result):
    """The objects, with the highest score first. Coordinates are in the image's pixels."""

    _found: Detections = field(repr=False)
    _remark: str = ""

    @property
    def boxes(self) -> np.ndarray:
        """(n, 4): x0, y0, x1, y1."""
        return self._found.boxes.numpy()

    @property
    def scores(self) -> np.ndarray:
        return self._found.scores.numpy()

    @property
    def labels(self) -> np.ndarray:
        """Positions in the model's `classes`."""
        return self._found.classes.numpy()

    @property
    def keypoints(self) -> np.ndarray | None:
        """(n, K, 3): x, y and a score."""
        return None if self._found.keypoints is None else self._found.keypoints.numpy()

    @cached_property
    def masks(self) -> np.ndarray | ObjectMasks | None:
        """Booleans (n, H, W), which take no memory until they are asked for."""
        if self._found.masks is None:
            return None
        return whole_masks(paste(self._found, self.image.size), self.image.size)

    def _remarks(self) -> list[str]:
        return [self._remark] if self._remark else []

    def __repr__(self) -> str:
        return f"DetectionResult(boxes={self.boxes}, scores={self.scores}, labels={self.labels})"

    def _marks(self) -> Marks:
        shown = self._found.select(self._found.scores >= self._legend.threshold)
        return {name: x.numpy() for name, x in shown._asdict().items() if x is not None}


@dataclass(frozen=True, eq=False)
class ReadoutResult(Result):
    """A classifier has a `label`, which is a position in the model's `classes`, and the
    `probabilities` of all. A regressor has `values`, and for keypoints also `keypoints` (K, 2).
    """

    label: int | None = None
    probabilities: np.ndarray | None = None
    values: np.ndarray | None = None
    keypoints: np.ndarray | None = None

    def _marks(self) -> Marks:
        names = self._legend.classes
        if self.keypoints is not None:
            return {"caption": np.array(""), "points": self.keypoints}
        if self.label is not None and self.probabilities is not None:
            return {"caption": np.array(f"{names[self.label]} {self.probabilities.max():.2f}")}
        assert self.values is not None
        lines = (f"{name}: {x:.6g}" for name, x in zip(names, self.values, strict=True))
        return {"caption": np.array("\n".join(lines))}


def draw(image: Image.Image, marks: Marks, legend: Legend) -> Image.Image:
    if "mask" in marks:
        return overlay(image, marks["mask"], legend.palette, legend.classes)
    if "caption" in marks:
        return draw_caption(image, str(marks["caption"]), marks.get("points"))
    found = Detections(**{name: torch.from_numpy(x) for name, x in marks.items()})
    return draw_detections(image, found, legend.classes, 0)
