"""Labelled and detected boxes. Corners are x0, y0, x1, y1, from 0 at the top left edge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.data.finding.files import tidy_name

if TYPE_CHECKING:
    from torch import Tensor

# LabelMe reserves these, and they pass from there into the formats that it is converted to.
NO_LABEL, NO_OBJECT = "__ignore__", "_background_"
RECTANGLES = ("rectangle", "rotated")
UNNAMED = "object"  # the one class of shapes that were given none


class Box(NamedTuple):
    """A `difficult` box is trained on, and neither wanted nor held against a detector. A `crowd`
    is not trained on, and excuses whatever is detected inside it. `outline` is a list of
    polygons, each x, y, x, y..., or COCO's run lengths, or a `Bitmap`.

    `drawn` is ``area``, ``rectangle``, ``rotated`` for a turned rectangle, or ``stroke`` for a line
    or a point. The shapes of one class and `group` are the parts of one object.
    """

    name: str
    corners: tuple[float, ...]
    difficult: bool = False
    crowd: bool = False
    outline: Any = None
    drawn: str = "area"
    group: object = None


def class_name(written: object) -> str:
    if not isinstance(written, str | int) or not (name := tidy_name(str(written))):
        raise ValueError("an object or a class has no name")
    return name


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Tools that do not know an image's size leave it out, or write 0."""
    size = round(float(width or 0)), round(float(height or 0))
    return size if all(size) else None


@contextmanager
def parsing(path: Path, remedy: str) -> Iterator[None]:
    """Inside, whatever a wrong or missing value raises is the file's mistake."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: cannot be read ({cause}). {remedy}.") from None


def corners_around(points: Any) -> tuple[float, ...]:
    pairs = np.array(points, dtype=float).reshape(-1, 2)
    return (*pairs.min(axis=0).tolist(), *pairs.max(axis=0).tolist())


@dataclass(frozen=True)
class Labelled:
    """As the file `source` has it. `size` is the width and height that it states, if any, and
    `relative` coordinates are fractions of those. `tags` are classes of the whole image, and
    `unused` names the kind of each shape that cannot be a box or an area.
    """

    image: Path
    source: Path
    size: tuple[int, int] | None
    boxes: list[Box]
    relative: bool = False
    tags: Sequence[str] = ()
    unused: Sequence[str] = ()


class Reading(NamedTuple):
    """What a format's reader found in each split, and the label files that it answers for."""

    splits: dict[str, list[Labelled]]
    files: set[Path]


@dataclass(frozen=True)
class GroundTruth:
    """Checked against its image. `size` and `boxes` (n, 4) are those of the upright one."""

    image: Path
    size: tuple[int, int]
    boxes: np.ndarray
    classes: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray

    @property
    def wanted(self) -> np.ndarray:
        return ~(self.difficult | self.crowd)


class Detections(NamedTuple):
    """One image's: (n, 4), (n,) and (n,)."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor

    def select(self, which: Tensor | slice) -> Detections:
        return Detections(*(field[which] for field in self))

    def ranked(self) -> Detections:
        return self.select(self.scores.argsort(descending=True, stable=True))

    def cpu(self) -> Detections:
        return Detections(*(field.cpu() for field in self))
