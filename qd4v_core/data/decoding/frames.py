"""Tells which way up an image's labels were drawn: masks, boxes, polygons and keypoints alike."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_core.data.decoding.images import open_image, orientation
from qd4v_core.data.finding.results import is_prelabel
from qd4v_core.errors import InputError

DRAWN_ON = ("auto", "upright", "stored")

Size = tuple[int, int]


class Frame(NamedTuple):
    """Labels were drawn on an image of `size`, and EXIF's `turn` takes them to the upright one."""

    size: Size
    turn: int = 1

    @property
    def upright(self) -> Size:
        return (self.size[1], self.size[0]) if self.turn > 4 else self.size

    @property
    def _flips(self) -> tuple[bool, bool]:
        return self.turn in (2, 3, 6, 7), self.turn in (3, 4, 7, 8)

    def points(self, points: np.ndarray) -> np.ndarray:
        """(..., 2), as x and y from the top left edge."""
        points = points[..., ::-1] if self.turn > 4 else points
        return np.where(self._flips, np.subtract(self.upright, points), points)

    def pixels(self, values: np.ndarray) -> np.ndarray:
        """(H, W)."""
        across, down = (-1 if flipped else 1 for flipped in self._flips)
        return (values.T if self.turn > 4 else values)[::down, ::across]


def find_frame(image: Path | str, source: object, size: Size | None, drawn_on: str) -> Frame:
    """`size` is the image's as the labels in `source` give it. `drawn_on` settles a tie."""
    with open_image(image) as header:
        stored = Frame(header.size, orientation(header))
    frames = {"upright": Frame(stored.upright), "stored": stored}
    fitting = {name: frame for name, frame in frames.items() if size in (None, frame.size)}
    if not fitting:
        assert size is not None
        raise InputError(
            f"{source}: labels an image of {size[0]}x{size[1]}, but {Path(image).name} is "
            f"{stored.upright[0]}x{stored.upright[1]}. Export the labels at the image's size."
        )
    if len(set(fitting.values())) == 1:
        return next(iter(fitting.values()))
    if is_prelabel(Path(str(source))):  # the model saw the image upright
        return frames["upright"]
    if drawn_on == "auto":
        raise InputError(
            f"{image}: its EXIF orientation is {stored.turn}, and {Path(str(source)).name} could "
            "have been drawn either way up. Pass --drawn-on upright if the labelling tool showed "
            "it as a photo viewer does, and otherwise --drawn-on stored."
        )
    return frames[drawn_on]
