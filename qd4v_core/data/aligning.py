"""Lays one thumbnail over another, and measures how well their detail agrees."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from qd4v_core.data.sketches import SIDE, Sketch

_NOISE = 1.5  # grey levels of detail that count as none
_LEAST_OVERLAP = 0.3  # of the image that has more of itself in the other
_LEAST_POINTS = 4  # that one motion must explain
_NEAR = 2.0  # pixels
_WORTH_REFINING = 0.35
_ENOUGH_DETAIL = 0.3  # of a thumbnail. With less, the agreement has to be closer
# With less detail, an image is one simple thing on a plain ground. Another with that thing in
# another place is then another sample, and no shifted copy.
_PLAIN = 0.15
_CENTRE = (SIDE - 1) / 2
_GRID = np.mgrid[1:SIDE:2, 1:SIDE:2].reshape(2, -1) - _CENTRE
_PLACES = np.vstack([_GRID, np.ones(_GRID.shape[1])])
_TURNS = [np.diag([a, b])[::swap] for swap in (1, -1) for a in (1, -1) for b in (1, -1)]
_TURNED = (np.array(_TURNS) @ _GRID + _CENTRE).round().astype(int)
_FOR_SHAPES = 8  # how much more closely the larger shapes must agree than the detail


class Match(NamedTuple):
    """`likeness` is 1 for the same pixels. `moved` is false if they lie in the same place."""

    likeness: float
    moved: bool


class View:
    """A sketch with its detail, in which every textured region has the same contrast."""

    def __init__(self, sketch: Sketch) -> None:
        self.sketch = sketch
        grey = sketch.thumbnail.astype(np.float32)
        fine, middle, coarse = (ndimage.gaussian_filter(grey, sigma) for sigma in (0.7, 1.8, 4))
        self.detail = _levelled(fine - middle, 7)
        self.samples = self.detail[1::2, 1::2].ravel()
        self.amount = float(np.mean(self.samples**2))
        shapes = _levelled(middle - coarse, 15)[_TURNED[:, 0], _TURNED[:, 1]]
        # Its larger shapes under each of `_TURNS`, which even a much smaller copy keeps.
        self.shapes = shapes / (np.linalg.norm(shapes, axis=1, keepdims=True) + 1e-6)

    @cached_property
    def slopes(self) -> np.ndarray:
        """How the samples change with each entry of a motion, (samples, 6)."""
        down, right = (x[1::2, 1::2].ravel() for x in np.gradient(self.detail))
        return np.vstack([down * _PLACES, right * _PLACES]).T


def _levelled(band: np.ndarray, window: int) -> np.ndarray:
    return band / np.sqrt(ndimage.uniform_filter(band**2, window).clip(0) + _NOISE**2)


def compare(first: View, second: View) -> Match:
    """Under the best affine motion that the keypoints, or a mirror or a quarter turn, suggest."""
    if first.sketch.digest == second.sketch.digest:
        return Match(1.0, False)
    correlations = second.shapes @ first.shapes[0]
    if min(first.amount, second.amount) < _PLAIN:
        return Match(1 - _FOR_SHAPES * (1 - float(correlations[0])), False)
    turn = int(correlations.argmax())
    whole = Match(1 - _FOR_SHAPES * (1 - float(correlations[turn])), turn != 0)
    motions = [np.pad(_TURNS[turn], ((0, 0), (0, 1))), *_by_keypoints(first.sketch, second.sketch)]
    return max(whole, *(_refined(first, second, motion) for motion in motions))


def _by_keypoints(first: Sketch, second: Sketch) -> list[np.ndarray]:
    """Tries the motion that each two matched keypoints give, mirrored and not."""
    if min(len(first.points), len(second.points)) < _LEAST_POINTS:
        return []
    alike = first.patches.astype(np.float32) @ second.patches.T.astype(np.float32)
    best = alike.argmax(axis=1)
    mutual = np.flatnonzero(alike.argmax(axis=0)[best] == np.arange(len(best)))
    mutual = mutual[np.argsort(-alike[mutual, best[mutual]], kind="stable")]
    if len(mutual) < _LEAST_POINTS:
        return []
    here, there = first.points[mutual] - _CENTRE, second.points[best[mutual]] - _CENTRE
    source, target = here @ [1, 1j], there @ [1, 1j]
    sources = np.stack([source, source.conj()])
    a, b = np.nonzero(np.tri(min(len(mutual), 10), k=-1))
    spans = sources[:, a] - sources[:, b]
    factors = (target[a] - target[b]) / np.where(np.abs(spans) > 4 * _NEAR, spans, np.inf)
    guessed = factors[..., None] * (sources[:, None] - sources[:, a, None]) + target[a, None]
    plausible = (np.abs(factors) > 0.5) & (np.abs(factors) < 2)
    explained = (np.abs(guessed - target) < _NEAR) & plausible[..., None]
    mirror, pair = np.unravel_index(explained.sum(axis=2).argmax(), factors.shape)
    if (kept := explained[mirror, pair]).sum() < _LEAST_POINTS:
        return []
    own, theirs = sources[mirror, kept], target[kept]
    factor = np.vdot(own - own.mean(), theirs) / np.vdot(own - own.mean(), own - own.mean())
    columns = np.array([factor, factor * (-1j if mirror else 1j), np.mean(theirs - factor * own)])
    return [np.stack([columns.real, columns.imag])]


def _refined(first: View, second: View, motion: np.ndarray) -> Match:
    """By a few steps of inverse compositional alignment (Baker and Matthews, 2004)."""
    best = Match(0.0, True)
    for _ in range(5):
        places = motion @ _PLACES
        inside = np.abs(places).max(axis=0) <= _CENTRE
        stretches = np.linalg.svd(motion[:, :2], compute_uv=False)
        overlap = inside.mean() * max(1, stretches.prod())
        if overlap < _LEAST_OVERLAP or stretches[0] > 1.5 * stretches[1]:
            break
        own = first.samples[inside]
        theirs = ndimage.map_coordinates(second.detail, places[:, inside] + _CENTRE, order=1)
        correlation = float(own @ theirs / (np.linalg.norm(own) * np.linalg.norm(theirs) + 1e-6))
        detail = float(own @ own) / len(first.samples)
        likeness = 1 - (1 - correlation) * max(1, _ENOUGH_DETAIL / (detail + 1e-6))
        if correlation < _WORTH_REFINING or likeness < best.likeness + 0.002:
            break
        best = Match(likeness, bool(np.abs(places - _GRID).max() > _NEAR / 2))
        slopes = first.slopes[inside]
        step = np.linalg.solve(slopes.T @ slopes + 1e-3 * np.eye(6), slopes.T @ (theirs - own))
        motion = motion @ np.linalg.pinv(np.eye(3) + np.vstack([step.reshape(2, 3), np.zeros(3)]))
    return best
