"""The 95% intervals of a segmenter's scores."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qd4v_dense.probe.scores import resampled_miou
from qd4v_dense.seg.metric import QDMetric
from qd4v_pretrain.core.resampling import Interval, Resampler


def intervals_of(
    scored: QDMetric, names: Sequence[str], resampler: Resampler, folder: Path | None = None
) -> dict[str, Interval]:
    """`names` are the branches'. The draws' scores are written to the `folder`."""
    tallies = scored.tallies.numpy()
    scores = {"fused": resampled_miou(tallies[:, -1], resampler.times)}
    if "baseline" in names:
        scores["baseline"] = resampled_miou(tallies[:, -2], resampler.times)
    if folder is not None:
        resampler.write(folder, scores)
    shown = float(tallies[:, -1, 1].any(axis=0).mean())
    return resampler.intervals(scores, partial(resampler.of_percentage, classes_shown=shown))
