"""The 95% intervals of a readout's scores."""

from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.scoring import resampled
from qd4v_tools.readout.settings import Settings


def groups_in(data: Data, root: Path, settings: Settings) -> list[str]:
    return data.splitter(root, settings).groups_of(range(len(data.images)))


def intervals_of(
    predictions: Tensor, data: Data, metric: str, resampler: Resampler, folder: Path | None = None
) -> dict[str, Interval]:
    """`predictions` ends with the baseline's and the fusion's. The draws' scores are written to
    the `folder`.
    """
    rows = {"fused": predictions[-1], "baseline": predictions[-2]}
    scores = {name: resampled(own, data, metric, resampler.times) for name, own in rows.items()}
    if folder is not None:
        resampler.write(folder, scores)
    if metric == "R2":
        return resampler.intervals(scores, resampler.of_r2)
    shown = len(np.unique(data.targets)) / len(data.names) if metric == "mean_per_class" else 1
    return resampler.intervals(scores, partial(resampler.of_percentage, classes_shown=shown))
