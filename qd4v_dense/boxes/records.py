"""Labelled and detected boxes. Corners are x0, y0, x1, y1, from 0 at the top left edge."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qd4v_pretrain.reading.files import tidy_name

if TYPE_CHECKING:
    from torch import Tensor


class Box(NamedTuple):
    """A `difficult` box is trained on, and neither wanted nor held against a detector. A `crowd`
    is not trained on, and excuses whatever is detected inside it. `outline` is a list of
    polygons, each x, y, x, y..., or COCO's run lengths.
    """

    name: str
    corners: tuple[float, ...]
    difficult: bool = False
    crowd: bool = False
    outline: Any = None


def class_name(written: object) -> str:
    if not isinstance(written, str | int) or not (name := tidy_name(str(written))):
        raise ValueError("an object or a class has no name")
    return name


def corners_around(points: Any) -> tuple[float, ...]:
    pairs = np.array(points, dtype=float).reshape(-1, 2)
    return (*pairs.min(axis=0).tolist(), *pairs.max(axis=0).tolist())


@dataclass(frozen=True)
class Labelled:
    """As the file `source` has it. `size` is the width and height that it states, if any, and
    `relative` coordinates are shares of those.
    """

    picture: Path
    source: Path
    size: tuple[int, int] | None
    boxes: list[Box]
    relative: bool = False


@dataclass(frozen=True)
class Truth:
    """Checked against its picture. `size` and `corners` (n, 4) are those of the upright one."""

    picture: Path
    size: tuple[int, int]
    corners: np.ndarray
    classes: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray

    @property
    def wanted(self) -> np.ndarray:
        return ~(self.difficult | self.crowd)


class Detections(NamedTuple):
    """One picture's: (n, 4), (n,) and (n,)."""

    corners: Tensor
    scores: Tensor
    classes: Tensor

    def select(self, which: Tensor | slice) -> Detections:
        return Detections(*(field[which] for field in self))

    def ranked(self) -> Detections:
        return self.select(self.scores.argsort(descending=True, stable=True))

    def cpu(self) -> Detections:
        return Detections(*(field.cpu() for field in self))
