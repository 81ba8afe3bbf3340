"""The 95% intervals of a detector's scores."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from qd4v_core.progress import progress
from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_dense.boxes.precision import SCORES, Ranking


def intervals_of(
    rankings: Mapping[str, Ranking], resampler: Resampler, folder: Path | None = None
) -> dict[str, dict[str, Interval]]:
    """For each of the `SCORES` of ``fused``, and of any ``baseline`` and the ``gain`` over it.
    The draws' AP is written to the `folder`.
    """
    # Of a few images, most draws are repeats.
    distinct, places = np.unique(resampler.times, axis=0, return_inverse=True)
    scores = {}
    for name in ("fused", "baseline"):
        if name in rankings:
            each = [rankings[name].means(times) for times in progress(distinct, "Resampling")]
            scores[name] = np.array(each)[places.ravel()]
    if folder is not None:
        resampler.write(folder, {name: own[:, 0] for name, own in scores.items()})
    shown = float(rankings["fused"].wanted.any(axis=0).mean())
    of_one = partial(resampler.of_percentage, classes_shown=shown)
    found: dict[str, dict[str, Interval]] = {}
    for column, key in enumerate(SCORES):
        drawn = {name: own[:, column] for name, own in scores.items()}
        for name, interval in resampler.intervals(drawn, of_one).items():
            found.setdefault(name, {})[key] = interval
    return found
