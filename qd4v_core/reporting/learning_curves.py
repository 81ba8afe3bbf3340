"""Says whether more labels would help, where a learning curve is surer than its noise."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from qd4v_core.reporting.resampling import FEWEST_UNITS, Interval, Resampler

# Points for each doubling of the images.
_CLEAR_GAIN = 1.0
_SLIGHT_GAIN = 0.3


def as_curve(
    points: Mapping[int, np.ndarray], resampler: Resampler, metric: str, learner: str
) -> dict[str, Any] | None:
    """``learning_curve`` in ``metrics.json``. `points` has the scores, for each row of the
    `resampler`'s times, that the `learner` gets from each number of images.
    """
    images = sorted(count for count, own in points.items() if count and np.isfinite(own[0]))
    if len(images) < 2:
        return None
    scores = [float(points[count][0]) for count in images]
    gains = (points[images[-1]] - points[images[0]]) / math.log2(images[-1] / images[0])
    return {
        "images": images,
        "scores": scores,
        "gain_per_doubling": float(gains[0]),
        "gain_interval": _gain_interval(images, scores, gains, resampler),
        "metric": metric,
        "scored_on": resampler.times.shape[1],
        "learner": learner,
    }


def _gain_interval(
    images: list[int], scores: list[float], gains: np.ndarray, resampler: Resampler
) -> Interval:
    """The noise comes from the scored images, and from the luck of which images each point learnt
    from. The points' scatter about a straight line stands for the second.
    """
    margin = resampler.margin(gains)
    if margin is None or len(images) < 3:
        return None
    doublings = np.log2(images)
    residuals = scores - np.polyval(np.polyfit(doublings, scores, 1), doublings)
    scatter = np.square(residuals).sum() / (len(images) - 2)
    slope_error = math.sqrt(scatter / (len(images) * doublings.var()))
    margin = math.hypot(margin, 2 * slope_error)
    return [float(gains[0]) - margin, float(gains[0]) + margin]


def among_groups(curve: dict[str, Any] | None, groups: Sequence[Hashable]) -> dict[str, Any] | None:
    """For a curve whose scored images were taken to be unrelated, and are in these `groups`.
    At worst a group's images are copies, so its interval is widened as if they were.
    """
    if curve is None or curve["gain_interval"] is None:
        return curve
    units = Resampler(groups).units
    if units < FEWEST_UNITS:
        return {**curve, "gain_interval": None}
    gain = curve["gain_per_doubling"]
    margin = (curve["gain_interval"][1] - gain) * math.sqrt(len(groups) / units)
    return {**curve, "gain_interval": [gain - margin, gain + margin]}


def advice_from(curve: Mapping[str, Any] | None) -> str | None:
    """None where the curve cannot tell."""
    if not curve or not curve["gain_interval"]:
        return None
    low, high = curve["gain_interval"]
    *_, before, last = curve["scores"]
    if 100 - last < _CLEAR_GAIN:
        return "The learning curve is at the top, so these images cannot show a gain from labels."
    if low >= _SLIGHT_GAIN and last - before >= _SLIGHT_GAIN:
        return (
            "More labels would probably help: each doubling of the images has added "
            f"{low:.1f} to {high:.1f} points."
        )
    if low > -_CLEAR_GAIN and high < _CLEAR_GAIN:
        return (
            "More labels of the same kind would probably change little: each doubling of the "
            "images has added less than a point."
        )
    return None
