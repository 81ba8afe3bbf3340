"""Labelled boxes. Corners are x0, y0, x1, y1, from 0 at the top left edge."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qd4v_core.data.finding.files import tidy_name
from qd4v_core.errors import InputError
from qd4v_core.progress import log

if TYPE_CHECKING:
    from qd4v_dense.data.boxes.run_lengths import Bitmap

# LabelMe reserves these, and they pass from there into the formats that it is converted to.
NO_LABEL, NO_OBJECT = "__ignore__", "_background_"
RECTANGLES = ("rectangle", "rotated")
UNNAMED = "object"  # the one class of shapes that were given none


class Pose(NamedTuple):
    """An object's keypoints, unchecked. `values` has x, y and, with three `columns`, COCO's
    visibility for each of `names`. `mirror` has each one's partner, if the data says.
    """

    names: Sequence[str]
    values: Any
    columns: int = 3
    mirror: Sequence[str] = ()


class Joined(tuple[Any, ...]):
    """The outlines of an object's several parts."""

    __slots__ = ()


class Box(NamedTuple):
    """A `difficult` box is trained on, and neither wanted nor held against a detector. A `crowd`
    is not trained on, and excuses whatever is detected inside it. `outline` is a list of
    polygons, each x, y, x, y..., or COCO's run lengths, or a `Bitmap`.

    `drawn` is ``area``, ``rectangle``, ``rotated`` for a turned rectangle, ``brushed`` for a mask
    that CVAT wrote as COCO, or ``stroke`` for a line or a point. The shapes of one class and
    `group` are the parts of one object. `area` is the one that COCO's JSON states.
    """

    name: str
    corners: tuple[float, ...]
    difficult: bool = False
    crowd: bool = False
    outline: Any = None
    drawn: str = "area"
    group: object = None
    keypoints: Pose | None = None
    area: float = 0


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


def log_remarks(remarks: Mapping[str, Sequence[Path]], warnings: Container[str]) -> None:
    """Each remark has the image of each of its cases."""
    for remark, images in remarks.items():
        say = log.warning if remark in warnings else log.info
        say(f"{remark}: {len(images)}, such as in {images[0].name}.")


def corners_around(points: Any) -> tuple[float, ...]:
    pairs = np.array(points, dtype=float).reshape(-1, 2)
    return (*pairs.min(axis=0).tolist(), *pairs.max(axis=0).tolist())


@dataclass(frozen=True)
class Labelled:
    """As the file `source` has it. `size` is the width and height that it states, if any, and
    `relative` coordinates are fractions of those. `tags` are classes of the whole image, and
    `unused` names the kind of each shape that cannot be a box or an area. `poses` are keypoints
    that were drawn apart from any box. Those that make an object by themselves have its class.
    `strokes` are its lines and points as scribbles. If it is `sparse`, a pixel under no shape has
    no label.

    An image is `finished` if its file says that somebody labelled it, even with no shape. A `batch`
    of images was labelled in one go, and `position` is the image's place in its file.
    `numbering` has the names of the classes by their numbers, where the file holds only those.
    """

    image: Path
    source: Path
    size: tuple[int, int] | None
    boxes: list[Box]
    relative: bool = False
    tags: Sequence[str] = ()
    unused: Sequence[str] = ()
    poses: Sequence[Box] = ()
    strokes: Sequence[Box] = ()
    sparse: bool = False
    finished: bool = False
    batch: str = ""
    position: int = 0
    numbering: Mapping[int, str] | None = None

    @property
    def has_file(self) -> bool:
        return self.source != self.image


class Reading(NamedTuple):
    """What a format's reader found in each split, and the label files that it answers for."""

    splits: dict[str, list[Labelled]]
    files: set[Path]


@dataclass(frozen=True)
class GroundTruth:
    """Checked against its image. `size` and `boxes` (n, 4) are those of the upright one.

    Where they were asked for, it has `masks`, which are empty for objects with no outline, and
    `keypoints` (n, K, 3) with the `areas` that their errors are measured against.
    """

    image: Path
    size: tuple[int, int]
    boxes: np.ndarray
    classes: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray
    masks: Sequence[Bitmap] | None = None
    keypoints: np.ndarray | None = None
    areas: np.ndarray | None = None

    @property
    def wanted(self) -> np.ndarray:
        return ~(self.difficult | self.crowd)

    @property
    def kinds(self) -> list[str]:
        """Of label that it has."""
        each = {"box": self.boxes, "mask": self.masks, "keypoint": self.keypoints}
        return [kind for kind, labels in each.items() if labels is not None]

    def wanted_for(self, kind: str) -> np.ndarray:
        """An object that lacks this kind of label is neither wanted nor held against a detector."""
        if kind == "mask" and self.masks is not None:
            return self.wanted & np.array([mask.width > 0 for mask in self.masks], dtype=bool)
        if kind == "keypoint" and self.keypoints is not None:
            return self.wanted & (self.keypoints[..., 2] > 0).any(axis=1)
        return self.wanted
