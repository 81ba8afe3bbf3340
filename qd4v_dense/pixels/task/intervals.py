"""The 95% intervals of a segmenter's scores."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qd4v_core.data.roles import Splitter
from qd4v_core.reporting.resampling import Interval, Resampler
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.scores import resampled_miou
from qd4v_dense.seg.metric import QDMetric


def resampler_of(
    scored: QDMetric, pairs: Sequence[Pair], splitter: Splitter[Pair], folds: int
) -> Resampler:
    groups = dict(zip((str(x.image) for x in pairs), splitter.groups_of(pairs), strict=True))
    return Resampler([groups[str(result.path)] for result in scored.each], folds)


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
