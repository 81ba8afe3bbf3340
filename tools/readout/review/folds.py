"""Fits a readout's heads on parts of its images: fold by fold, and for its learning curve."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_core.data.roles import Parts
from qd4v_core.progress import progress, without_bars
from qd4v_core.reporting.learning_curves import as_curve
from qd4v_core.reporting.reports import headline
from qd4v_core.reporting.resampling import Resampler
from qd4v_core.reporting.verdicts import describe_out_of_fold
from qd4v_tools.readout.data.requirements import differ
from qd4v_tools.readout.features import Features, Pooling
from qd4v_tools.readout.intervals import groups_in, intervals_of
from qd4v_tools.readout.preparation import ReadoutSetup
from qd4v_tools.readout.probing import choose_pooling, probe
from qd4v_tools.readout.scoring import resampled, score_all, score_one

_MOST_FOR_A_CURVE = 10_000  # images


def cross_validate(
    setup: ReadoutSetup,
    poolings: Sequence[Pooling],
    features: Features,
    folds: Sequence[Parts[int]],
) -> Tensor:
    """Each branch's predictions and then the fusion's, for all the folds' images in their order."""
    data, each = setup.data, []
    for fold in progress(folds, "Fitting folds"):
        rows = (np.array(fold.fit), np.array(fold.held_out, int))
        with without_bars():
            pooling, _ = choose_pooling(poolings, features, data, rows, setup.device)
        heads, _ = probe(pooling, features, data, rows, setup.settings, setup.device, setup.metric)
        each.append(heads(pooling.blocks(features, fold.report)))
    return torch.cat(each, dim=1)


def describe_folds(setup: ReadoutSetup, predictions: Tensor, roles: Parts[int]) -> dict[str, Any]:
    data, metric = setup.data, setup.metric
    scored, fused = data.take(roles.out_of_fold), predictions[-1]
    pairs = zip(fused.split([len(fold.report) for fold in roles.folds]), roles.folds, strict=True)
    each = [score_one(own, data.take(fold.report))[metric] for own, fold in pairs]
    resampler = Resampler(groups_in(scored, setup.source.path, setup.settings), len(roles.folds))
    interval = intervals_of(predictions, scored, metric, resampler)["fused"]
    scores = headline(score_all(predictions, scored), metric)
    return describe_out_of_fold(scores, metric, each, interval, resampler)


def learning_curve(
    setup: ReadoutSetup, pooling: Pooling, features: Features, roles: Parts[int], branch: int
) -> dict[str, Any] | None:
    data, points = setup.data, {}
    if setup.settings.published or not roles.held_out or len(roles.fit) > _MOST_FOR_A_CURVE:
        return None
    settings = replace(setup.settings, fusion="equal", refit=False)
    alone = {x: features[x][min(branch, len(features[x]) - 1)][None] for x in pooling.parts}
    held_out, scored = np.array(roles.held_out), data.take(roles.held_out)
    resampler = Resampler(groups_in(scored, setup.source.path, setup.settings))
    for fit in (np.array(roles.fit[::step]) for step in (4, 2, 1)):
        if differ(data, fit):
            rows = (fit, held_out)
            heads, _ = probe(pooling, alone, data, rows, settings, setup.device, setup.metric)
            predictions = heads(pooling.blocks(alone, held_out))[-1]
            points[len(fit)] = resampled(predictions, scored, setup.metric, resampler.times)
    return as_curve(points, resampler, setup.metric, "one linear head")
