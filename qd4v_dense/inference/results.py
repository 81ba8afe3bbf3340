"""What a segmenter or a detector gives for one image."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from qd4v_core.errors import some
from qd4v_core.prediction.results import Legend, Marks, Result
from qd4v_dense.boxes.masks import paste
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.masks.overlays import overlay
from qd4v_dense.inference.object_masks import ObjectMasks, whole_masks

_MOST_NAMED = 6  # classes in a repr


@dataclass(frozen=True, eq=False, repr=False)
class SegmentationResult(Result):
    """Both are (H, W). `mask` has positions in the model's `classes` as uint8, and `confidence`
    each pixel's probability of that class as float32.
    """

    mask: np.ndarray
    confidence: np.ndarray
    _probabilities_of: Callable[[Image.Image], np.ndarray] | None = None

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Of every class, (classes, H, W) as float32. They take no memory until asked for."""
        assert self._probabilities_of is not None
        return self._probabilities_of(self.image)

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the probabilities, and not the model that would give them."""
        return {**vars(self), "probabilities": self.probabilities, "_probabilities_of": None}

    def _summary(self) -> str:
        fractions = np.bincount(self.mask.ravel()) / self.mask.size
        largest = [x for x in np.argsort(-fractions, kind="stable") if fractions[x]]
        return some([f"{self._legend.classes[x]} {fractions[x]:.1%}" for x in largest], _MOST_NAMED)

    def _marks(self) -> Marks:
        return {"mask": self.mask}

    @staticmethod
    def _draw(image: Image.Image, marks: Marks, legend: Legend) -> Image.Image:
        return overlay(image, marks["mask"], legend.palette, legend.classes)


@dataclass(frozen=True, eq=False, repr=False)
class DetectionResult(Result):
    """The objects, with the highest score first. Coordinates are in the image's pixels."""

    _found: Detections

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

    @property
    def _likely(self) -> Detections:
        """Those that are drawn, and that become labels."""
        return self._found.select(self._found.scores >= self._legend.threshold)

    def _summary(self) -> str:
        counts = Counter(self._likely.classes.tolist())
        named = [f"{count} {self._legend.classes[x]}" for x, count in counts.most_common()]
        likely = f"{some(named, _MOST_NAMED) or 'nothing'} from a score of"
        return f"{likely} {self._legend.threshold:.2f}; {len(self.scores)} in all"

    def _marks(self) -> Marks:
        return {name: x.numpy() for name, x in self._likely._asdict().items() if x is not None}

    @staticmethod
    def _draw(image: Image.Image, marks: Marks, legend: Legend) -> Image.Image:
        from qd4v_dense.boxes.drawing import draw_detections  # which imports matplotlib

        found = Detections(**{name: torch.from_numpy(x) for name, x in marks.items()})
        return draw_detections(image, found, legend.classes, 0)
