"""``qd4v few-shot``: episodes for classes, and small draws of train for numbers and keypoints."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core import runs
from qd4v_core.data.roles import Parts
from qd4v_core.errors import InputError, require
from qd4v_core.progress import progress
from qd4v_core.reporting.reports import headline, write_metrics
from qd4v_core.reporting.resampling import draws, write_resampled
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.data.requirements import require_learnable
from qd4v_tools.readout.features import Pooling
from qd4v_tools.readout.preparation import ReadoutSetup, prepare, write_config
from qd4v_tools.readout.probing import probe
from qd4v_tools.readout.report import write_report
from qd4v_tools.readout.scoring import about, require_scorable, score_all
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.solvers.episodes import draw_episodes, interval, solve_episodes

_PENALTY_ON_UNIT_FEATURES = 0.01
_FEWEST_DRAWN = 5


def run_few_shot(
    settings: Settings, run: Path, *, device: str, overwrite: bool, resume: bool
) -> dict[str, Any]:
    require(settings.method == "probe", "method", settings.method, "probe for few-shot")
    require(not settings.shift, "shift", settings.shift, "empty for few-shot")
    require(not settings.folds, "folds", settings.folds, "left out for few-shot")
    flags = {"overwrite": overwrite, "resume": resume}
    setup = prepare(settings, run, "few-shot", device, **flags)
    # There is no val to choose on, and positions need a grid.
    spatial = setup.data.kind == "keypoints" and not settings.published
    stages = settings.stages if settings.stages != "auto" else "both" if spatial else "last"
    pooling = Pooling(stages, settings.grid or (4 if spatial else 1))
    cache = FeatureCache(setup.ensemble, setup.view, setup.settings, setup.device)
    experiment = _episodes if setup.data.kind == "classes" else _low_shot
    return experiment(setup, pooling, cache, run, flags)


def _episodes(
    setup: ReadoutSetup, pooling: Pooling, cache: FeatureCache, run: Path, flags: dict[str, bool]
) -> dict[str, Any]:
    settings, split = setup.settings, setup.data.last_split
    fusion = (
        "equal" if settings.fusion == "auto" and not settings.published else settings.fusion_method
    )
    require(fusion in ("equal", "least_squares"), "fusion", fusion, "equal or least_squares here")
    data = setup.data.take(setup.data.rows(split))
    shape = (settings.episodes, settings.ways, settings.shots, settings.queries)
    rows = torch.tensor(draw_episodes(data.targets, data.names, shape, settings.seed))
    prints = cache.check(data)

    with runs.own_run(run, "few-shot", **flags):
        splitter = data.splitter(setup.source.path, settings)
        splitter.record(Parts([], [], list(range(len(data.images))), split)).write(run)
        features, penalty = cache(data, pooling.parts, prints), 1.0
        if not settings.published:
            scale = len(features) ** -0.5
            features = {part: scale * F.normalize(x, dim=2) for part, x in features.items()}
            penalty = _PENALTY_ON_UNIT_FEATURES
        blocks = pooling.blocks(features).to(setup.device)
        used, stack = settings.fused(len(blocks)), fusion == "least_squares"
        scores, weights = solve_episodes(blocks, rows, settings.shots, penalty, used, stack)
        fit = {key: getattr(settings, key) for key in ("episodes", "ways", "shots")}
        fit.update(queries=rows.shape[2] - settings.shots, fusion=fusion, features=str(pooling))
        head = {"task": "few-shot", "split": "all" if split == "train" else split, "metric": "top1"}
        return _finish(setup, head, 100 * scores, weights, fit, {"report": len(data.images)}, run)


def _low_shot(
    setup: ReadoutSetup, pooling: Pooling, cache: FeatureCache, run: Path, flags: dict[str, bool]
) -> dict[str, Any]:
    settings, data, where = setup.settings, setup.data, str(setup.source.path)
    splitter = data.splitter(setup.source.path, settings)
    roles = splitter.divide(data.by_split())
    train = np.intersect1d(data.rows("train"), roles.fit + roles.held_out)
    count, report = round(settings.fraction * len(train)), data.take(roles.report)
    if count < _FEWEST_DRAWN:
        raise InputError(
            f"A fraction of {settings.fraction} is {count} of the {len(train)} training images of "
            f"{where}, and {_FEWEST_DRAWN} are needed. Raise --fraction."
        )
    require_learnable(data, train, where)
    require_scorable(report, setup.metric, where)
    prints = cache.check(data)

    with runs.own_run(run, "few-shot", **flags):
        splitter.record(Parts(train.tolist(), [], roles.report, roles.report_split)).write(run)
        features = cache(data, pooling.parts, prints)
        chance = np.random.default_rng(settings.seed)
        blocks, scores, weights = pooling.blocks(features, roles.report), [], []
        for _ in progress(range(settings.draws), "Fitting draws"):
            drawn = chance.choice(train, count, replace=False)
            held = max(2, round(settings.held_out * count))
            rows = (drawn[held:], drawn[:held])  # the budget of labels includes those held out
            heads, _ = probe(pooling, features, data, rows, settings, setup.device, setup.metric)
            scores.append([x[setup.metric] for x in score_all(heads(blocks), report).values()])
            weights.append(heads.weights)
        fit = {"draws": settings.draws, "share": settings.fraction, "features": str(pooling)}
        fit["fusion"] = settings.fusion_method
        head = {"task": "low-shot", "split": roles.report_split, "metric": setup.metric}
        images = {"fit": count, "report": len(roles.report)}
        table = torch.tensor(scores, dtype=torch.float64)
        return _finish(setup, head, table, torch.stack(weights), fit, images, run)


def _finish(
    setup: ReadoutSetup,
    head: dict[str, Any],
    scores: Tensor,
    weights: Tensor,
    fit: dict[str, Any],
    images: dict[str, int],
    run: Path,
) -> dict[str, Any]:
    """`scores` is (draws, branches + 1), and `weights` (draws, branches)."""
    described, means = about(setup.ensemble), scores.mean(dim=0).tolist()
    names = [*described["outputs"], "fused"]
    intervals = {name: interval(own) for name, own in zip(names, scores.T, strict=True)}
    each = {name: {head["metric"]: mean} for name, mean in zip(names, means, strict=True)}
    metrics = {
        **head,
        **headline(each, head["metric"]),
        "weights": weights.mean(dim=0).tolist(),
        "classes": setup.data.names,
        **described,
        "data": setup.source.name,
        "scores": each,
        "intervals": {**intervals, "gain": interval(scores[:, -1] - scores[:, -2])},
        "fit": {**fit, "protocol": setup.settings.protocol, "views": setup.settings.views},
        "pictures": images,
    }
    by_draw = draws(len(scores)) @ scores.cpu().numpy() / len(scores)
    write_resampled(run, {"fused": by_draw[:, -1], "baseline": by_draw[:, -2]})
    write_config(setup.settings, run)
    metrics = write_metrics(run, metrics)
    write_report(run, metrics)
    return metrics
