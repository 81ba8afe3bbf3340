"""An image reduced to what finding its near-duplicates needs: a thumbnail and some keypoints."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from scipy import fft, ndimage

from qd4v_core.data.decoding.images import as_rgb, open_image, read_unscaled
from qd4v_core.data.decoding.survey import check_each, within_memory
from qd4v_core.errors import InputError

SIDE = 64
KEYPOINTS = 40
_SIGMAS = 1.4 ** np.arange(5)
_FAINT = 1.0  # a keypoint's least response, where the thumbnail's values span 255
_PATCH = np.linspace(-3.5, 3.5, 6)  # in units of the keypoint's sigma
_FREQUENCIES = np.triu_indices(8)
_REMEMBERED = 20_000  # images, since a command divides its data more than once


class Sketch(NamedTuple):
    """`thumbnail` (SIDE, SIDE) is grey, and stretched to the full range of bytes.

    `layout` describes all of it, and each row of `patches` what lies around one of the `points`,
    which are rows and columns. Neither changes if the image is mirrored, turned or brightened.
    """

    digest: bytes
    thumbnail: np.ndarray
    layout: np.ndarray
    points: np.ndarray
    patches: np.ndarray


def sketch_all(paths: Sequence[Path | None]) -> list[Sketch | None]:
    """None for a blank image, and for a file that cannot be read, which the checks will name."""
    return [sketch for _, sketch in check_each(paths, _sketch_file, "Looking for near-duplicates")]


def _sketch_file(path: Path | None) -> Sketch | None:
    if path is None:
        return None
    try:
        status = path.stat()
        return _sketch_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, InputError):
        return None


@lru_cache(maxsize=_REMEMBERED)
def _sketch_version(path: Path, version: object) -> Sketch | None:
    with within_memory(path):
        image = _read_small(path)
        digest = xxhash.xxh3_64_digest(image.tobytes())
        if all(low == high for low, high in np.reshape(image.getextrema(), (-1, 2))):
            return None
        small = image.resize((2 * SIDE, 2 * SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    # The plain mean of the bands, which a change of hue alters less than it does the luma.
    grey = np.asarray(small, np.float32).reshape(SIDE, 2, SIDE, 6).mean(axis=(1, 3))
    grey = (grey - grey.min()) * (255 / max(float(np.ptp(grey)), 1))
    return Sketch(digest, grey.round().astype(np.uint8), _layout(grey), *_keypoints(grey))


def _read_small(path: Path) -> Image.Image:
    """Whatever bands a command is given, so that all commands find the same groups."""
    with open_image(path) as stored:
        if isinstance(stored, JpegImageFile):
            stored.draft(None, (2 * SIDE, 2 * SIDE))  # which decodes it at down to an eighth
            return as_rgb(stored, path)
    return read_unscaled(path)


def _layout(grey: np.ndarray) -> np.ndarray:
    """The magnitudes of the lowest frequencies, with rows and columns taken alike."""
    rows, columns = _FREQUENCIES
    spectrum = np.abs(fft.dctn(grey)[:8, :8])
    magnitudes = (spectrum + spectrum.T)[rows, columns] * np.hypot(rows, columns)
    return _as_bytes(magnitudes[None])[0]


def _keypoints(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The strongest extrema of differences of Gaussians, as in SIFT (Lowe, 2004)."""
    blurred = np.stack([ndimage.gaussian_filter(grey, sigma, truncate=3) for sigma in _SIGMAS])
    response = np.abs(np.diff(blurred, axis=0))
    inner = response[:, 1:-1, 1:-1]
    in_rows = np.maximum(np.maximum(response[:, :-2], response[:, 2:]), response[:, 1:-1])
    around = np.maximum(np.maximum(in_rows[..., :-2], in_rows[..., 2:]), in_rows[..., 1:-1])
    level, row, column = np.nonzero((inner == around) & (inner > _FAINT))
    row, column = row + 1, column + 1

    def at(down: int, right: int) -> np.ndarray:
        return response[level, row + down, column + right]

    slope = np.stack([at(1, 0) - at(-1, 0), at(0, 1) - at(0, -1)], axis=1) / 2
    bend = 2 * at(0, 0)[:, None] - np.stack([at(1, 0) + at(-1, 0), at(0, 1) + at(0, -1)], axis=1)
    twist = (at(1, 1) + at(-1, -1) - at(1, -1) - at(-1, 1)) / 4
    # A point on an edge could lie anywhere along it, so this favours round blobs.
    strength = (bend.prod(axis=1) - twist**2) / (bend.sum(axis=1) + 1e-6) * _SIGMAS[level]
    points = np.stack([row, column], axis=1) + slope / (bend + 1e-6)
    inside = np.minimum(points, SIDE - 1 - points).min(axis=1) >= 3 * _SIGMAS[level]
    chosen = np.flatnonzero(inside)[np.argsort(-strength[inside], kind="stable")[:KEYPOINTS]]
    return points[chosen].astype(np.float32), _describe(blurred, level[chosen], points[chosen])


def _describe(blurred: np.ndarray, level: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Each patch is turned so that it brightens downwards, and mirrored by its own asymmetry."""
    down, right = (x.ravel() for x in np.meshgrid(_PATCH, _PATCH, indexing="ij"))
    offsets = down + 1j * right
    weights = np.exp(-(np.abs(offsets) ** 2) / 18)

    def sample(turns: np.ndarray) -> np.ndarray:
        moved = (_SIGMAS[level] * turns)[:, None] * offsets
        levels = np.broadcast_to(level[:, None], moved.shape)
        where = [levels, points[:, :1] + moved.real, points[:, 1:] + moved.imag]
        return ndimage.map_coordinates(blurred, where, order=1, mode="nearest")

    direction = sample(np.ones(len(level))) @ (weights * offsets)
    patches = sample(np.exp(1j * np.angle(direction)))
    mirrored = patches.reshape(-1, len(_PATCH), len(_PATCH))[:, :, ::-1].reshape(patches.shape)
    patches = np.where((patches @ (weights * down * right) < 0)[:, None], mirrored, patches)
    # All have a blob and a slope, which would make them all alike.
    common = np.linalg.qr(np.stack([np.ones_like(down), down, weights**4], axis=1))[0]
    return _as_bytes(patches - 0.7 * patches @ common @ common.T)


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    """Each row is centred, and has a length of 127."""
    rows = rows - rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return (127 * rows / (lengths + 1e-6)).round().astype(np.int8)
