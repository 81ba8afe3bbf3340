"""A readout's learning curve: one branch's head, fitted on more and more of the images."""

from dataclasses import replace
from typing import Any

from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import Splitter
from qd4v_core.reporting.learning_curves import as_curve
from qd4v_core.reporting.resampling import Resampler
from qd4v_tools.readout.features import Pooling
from qd4v_tools.readout.probing import Probe
from qd4v_tools.readout.scoring import resampled

_MOST_IMAGES = 10_000


def learning_curve(
    probe: Probe, pooling: Pooling, branch: int, parts: Parts[int], splitter: Splitter[int]
) -> dict[str, Any] | None:
    if probe.settings.published or not parts.held_out or len(parts.fit) > _MOST_IMAGES:
        return None
    features = {}
    for part in pooling.parts:
        each = probe.features[part]  # which has one copy of a map that the branches share
        features[part] = each[min(branch, len(each) - 1)][None]
    settings = replace(probe.settings, fusion="equal", refit=False)
    alone = replace(probe, features=features, settings=settings)
    scored = probe.data.take(parts.held_out)
    resampler = Resampler(splitter.groups_of(parts.held_out))
    points = {}
    for step in (4, 2, 1):
        rows = parts.fit[::step]
        if probe.data.labels_differ(rows):
            heads, _ = alone.fit(pooling, rows, parts.held_out)
            predictions = heads(pooling.blocks(features, parts.held_out))[-1]
            points[len(rows)] = resampled(predictions, scored, probe.metric, resampler.times)
    return as_curve(points, resampler, probe.metric, "one linear head")
