"""The shapes that labelling tools draw, each as a box with an outline. Angles turn clockwise."""

import base64
import io
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from qd4v_dense.data.boxes.records import Box, corners_around
from qd4v_dense.data.boxes.run_lengths import Bitmap

_AROUND = np.arange(64) * np.pi / 32


def as_points(written: ArrayLike) -> np.ndarray:
    """(n, 2)."""
    points = np.array(written, dtype=float)
    if points.ndim != 2 or points.shape[1] != 2 or not (np.abs(points) < 1e9).all():
        raise ValueError("a shape's points are not pairs of finite numbers")
    return points


def polygon(name: str, points: ArrayLike, drawn: str = "area") -> Box:
    ring = as_points(points)
    return Box(name, corners_around(ring), outline=[ring.ravel().tolist()], drawn=drawn)


def spanning(x: float, y: float, width: float, height: float) -> tuple[float, ...]:
    """A box's corners. One that was dragged upwards or leftwards has a negative side."""
    return min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height)


def rectangle(
    name: str, corners: Sequence[float], degrees: float = 0, about: np.ndarray | None = None
) -> Box:
    """Turned `about` a point: left out, its centre. Its box is the upright one around it."""
    x0, y0, x1, y1 = corners
    ring = as_points([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
    if not degrees % 360:  # ends that are the wrong way round stay so, and have no area
        return polygon(name, ring, "rectangle")._replace(corners=tuple(map(float, corners)))
    centre = ring.mean(axis=0) if about is None else about
    return polygon(name, _turned(ring, degrees, centre), "rotated")


def ellipse(name: str, centre: ArrayLike, radii: ArrayLike, degrees: float = 0) -> Box:
    centre, radii = as_points(np.array([centre, radii], dtype=float))
    ring = centre + radii * np.c_[np.cos(_AROUND), np.sin(_AROUND)]
    if not degrees:
        return polygon(name, ring)
    ring = _turned(ring, degrees, centre)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    reach = np.hypot(radii * cos, radii[::-1] * sin).round(6)
    return polygon(name, ring)._replace(corners=corners_around([centre - reach, centre + reach]))


def stroke(name: str, points: ArrayLike, width: float) -> Box:
    """A line through `points`, or a dot at a single one."""
    path = as_points(points)
    joints = path if len(path) == 1 else path[1:-1]
    rings = [ellipse(name, point, (width / 2, width / 2)).outline[0] for point in joints]
    for start, end in pairwise(path):
        if length := np.linalg.norm(end - start):
            side = (end - start)[::-1] * (-1, 1) * (width / 2 / length)
            rings.append(np.ravel([start + side, end + side, end - side, start - side]).tolist())
    return Box(name, corners_around(path), outline=rings or [path.ravel().tolist()], drawn="stroke")


def brushed(name: str, inside: np.ndarray, left: int = 0, top: int = 0) -> Box:
    bitmap = Bitmap.of(inside, left, top)
    return Box(name, bitmap.corners, outline=bitmap)


def from_base64_png(text: str) -> np.ndarray:
    """Where it is not zero."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            return np.atleast_3d(np.asarray(image))[..., :3].any(axis=2)
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("a mask is not a whole PNG file") from None


def _turned(points: np.ndarray, degrees: float, about: ArrayLike) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((points - about) @ [[cos, sin], [-sin, cos]] + about).round(6)
