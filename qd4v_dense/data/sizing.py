"""Says what the size of an image means, so that a model predicts at the scale that it learnt.

Tiles of a map, and the frames of one camera, have a fixed scale: a larger image shows more ground,
and is predicted in tiles. Photos from many cameras are whole scenes: a larger one shows the same
things in more pixels, and is resized.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_SAME_SIZE = 1.3  # the ratio of the longer sides, within which images count as one size
_FEWEST_MEASURED = 4  # images


class Sizing(NamedTuple):
    """The usual training image has a longer side of `usual_side`, and was seen at `seen_side`."""

    usual_side: int
    seen_side: int
    whole_scenes: bool

    def factor(self, side: Any) -> Any:
        """By which an image with this longer side is resized. In a trace, the side is a tensor."""
        return self.seen_side / (side if self.whole_scenes else self.usual_side)


def have_one_size(sides: Sequence[int]) -> bool:
    """By their longer sides. A few odd images, such as a map's corner tiles, do not count."""
    low, high = np.quantile(sides, [0.25, 0.9], method="nearest")
    return bool(high <= _SAME_SIZE * low)


def are_whole_scenes(sides: Sequence[int], extents: Sequence[tuple[int, float]]) -> bool:
    """`sides` has the longer side of each training image. `extents` pairs some of those with the
    usual size of what is labelled in that image, in pixels.

    Images of mixed sizes are whole scenes, unless their labels show that things keep their size.
    """
    if have_one_size(sides):
        return False
    if len(extents) < _FEWEST_MEASURED or len({side for side, _ in extents}) < 2:
        return True
    from scipy.stats import linregress  # which is slow to import

    growth = linregress(*np.log(extents).T)  # a slope of 1 in whole scenes, and of 0 in crops
    return bool(growth.slope + growth.stderr >= 0.5)
