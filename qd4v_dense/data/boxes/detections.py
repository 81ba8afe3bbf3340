"""What a detector finds in one image. Corners are x0, y0, x1, y1, from 0 at the top left edge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Detections(NamedTuple):
    """One image's: (n, 4), (n,) and (n,). `masks` (n, S, S) are probabilities from 0 to 255 over
    each box, and `keypoints` (n, K, 3) are x, y and a score.

    Until a refiner has changed them, they may have its `outlines` and their expected `qualities`.
    """

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    masks: Tensor | None = None
    keypoints: Tensor | None = None
    outlines: Tensor | None = None
    qualities: Tensor | None = None

    @classmethod
    def join(cls, each: Sequence[Detections]) -> Detections:
        import torch

        fields: Any = (None if x[0] is None else torch.cat(x) for x in zip(*each, strict=True))
        return cls(*fields)

    def select(self, which: Tensor | slice) -> Detections:
        return self._each(lambda field: field[which])

    def ranked(self) -> Detections:
        return self.select(self.scores.argsort(descending=True, stable=True))

    def cpu(self) -> Detections:
        return self._each(lambda field: field.cpu())

    def moved(self, x: float, y: float) -> Detections:
        shift = self.boxes.new_tensor
        points = None if self.keypoints is None else self.keypoints + shift([x, y, 0])
        return self._replace(boxes=self.boxes + shift([x, y, x, y]), keypoints=points)

    def _each(self, change: Callable[[Tensor], Tensor]) -> Detections:
        fields: Any = (None if field is None else change(field) for field in self)
        return Detections(*fields)
