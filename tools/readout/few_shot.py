"""``qd4v few-shot``: episodes for classes, and small draws of train for numbers and keypoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.errors import InputError, require
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.storing import write_files
from qd4v_core.pipeline.training import check_work_dir
from qd4v_core.progress import progress
from qd4v_core.reporting.reports import headline, report, write_metrics
from qd4v_core.reporting.resampling import draws, resampled_as_json
from qd4v_core.storage.work_dirs import own_run
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.data.requirements import require_learnable
from qd4v_tools.readout.examples import Examples
from qd4v_tools.readout.features import Features, Pooling
from qd4v_tools.readout.model import Readout, unfitted_readout
from qd4v_tools.readout.probing import Probe
from qd4v_tools.readout.report import PACKAGE, PAGE
from qd4v_tools.readout.scoring import require_scorable, score_all
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.solvers.episodes import draw_episodes, interval, solve_episodes
from qd4v_tools.readout.task import Readouts

_PENALTY_ON_UNIT_FEATURES = 0.01
_FEWEST_DRAWN = 5


class FewShot(Readouts):
    """It reads its settings and data as `linear-eval` does, and stores no model."""

    command = "few-shot"

    def run(
        self,
        settings: Settings,
        work_dir: Path,
        device: torch.device,
        overwrite: bool,
        resume: bool,
    ) -> dict[str, Any]:
        require(settings.method == "probe", "method", settings.method, "probe for few-shot")
        require(not settings.shift, "shift", settings.shift, "empty for few-shot")
        require(not settings.folds, "folds", settings.folds, "left out for few-shot")
        resumed = check_work_dir(self, settings, work_dir, overwrite=overwrite, resume=resume)
        data = self.open(settings, resumed)
        readout = unfitted_readout(data.settings, data.source, data.whole, data.metric)
        # There are no held-out images to choose the features on, and positions need a grid.
        spatial = readout.kind == "keypoints" and not settings.published
        usual = Pooling("both", 4) if spatial else Pooling("last", 1)
        stages = usual.stages if settings.stages == "auto" else settings.stages
        pooling = Pooling(stages, settings.grid or usual.grid)
        plan = _episodes if readout.kind == "classes" else _low_shot
        data, parts, about, solve = plan(data, pooling, device)
        cache = FeatureCache(readout.ensemble, readout.view, data.settings, Processes(device))
        cache.check(data.whole, data.contents)

        with own_run(work_dir, self.command, overwrite=overwrite, resume=resume) as run:
            run.write(runs.SPLITS, data.splitter.record(parts).as_json())
            scores, weights = solve(cache.get(data.whole, pooling.parts, data.contents))
            by_draw = draws(len(scores)) @ scores.numpy() / len(scores)
            resampled = resampled_as_json({"fused": by_draw[:, -1], "baseline": by_draw[:, -2]})
            write_files(run, {runs.RESAMPLED: resampled, **self.config_files(readout)})
            about["fit"].update(
                features=str(pooling), protocol=settings.protocol, views=settings.views
            )
            results = _results(readout, about["metric"], scores, weights)
            metrics = write_metrics(run, {**about, **results, "data": data.name})
            report(run, metrics, PACKAGE, PAGE, examples=(), confusion=None, seconds=())
            return metrics


class _Experiment(NamedTuple):
    """One that has been checked. `about` has its own keys of ``metrics.json``.

    From the features of its `data`, `solve` gives each draw's scores (draws, branches + 1) and
    weights (draws, branches).
    """

    data: Examples
    parts: Parts[int]
    about: dict[str, Any]
    solve: Callable[[Features], tuple[Tensor, Tensor]]


def _episodes(everything: Examples, pooling: Pooling, device: torch.device) -> _Experiment:
    settings, split = everything.settings, everything.whole.last_split
    fusion = settings.fusion_method
    if settings.fusion == "auto" and not settings.published:
        fusion = "equal"
    require(fusion in ("equal", "least_squares"), "fusion", fusion, "equal or least_squares here")
    whole = everything.whole.take(everything.splits[split])
    data = Examples.of(everything.source, whole, settings, "top1")
    shape = (settings.episodes, settings.ways, settings.shots, settings.queries)
    rows = torch.tensor(draw_episodes(whole.targets, whole.names, shape, settings.seed))

    def solve(features: Features) -> tuple[Tensor, Tensor]:
        penalty = 1.0
        if not settings.published:
            scale = len(features) ** -0.5
            features = {part: scale * F.normalize(x, dim=2) for part, x in features.items()}
            penalty = _PENALTY_ON_UNIT_FEATURES
        blocks = pooling.blocks(features).to(device)
        used = settings.fused(len(blocks))
        stack = fusion == "least_squares"
        accuracies, weights = solve_episodes(blocks, rows, settings.shots, penalty, used, stack)
        return 100 * accuracies, weights

    about = {
        "task": "few-shot",
        "split": "all" if split == "train" else split,
        "metric": data.metric,
        "images": {"report": len(data.rows)},
        "fit": {
            "episodes": settings.episodes,
            "ways": settings.ways,
            "shots": settings.shots,
            "queries": rows.shape[2] - settings.shots,
            "fusion": fusion,
        },
    }
    return _Experiment(data, Parts([], [], list(data.rows), split), about, solve)


def _low_shot(data: Examples, pooling: Pooling, device: torch.device) -> _Experiment:
    settings, whole, parts = data.settings, data.whole, data.divide()
    train = np.intersect1d(whole.rows("train"), parts.fit + parts.held_out)
    count = round(settings.fraction * len(train))
    if count < _FEWEST_DRAWN:
        raise InputError(
            f"A fraction of {settings.fraction} is {count} of the {len(train)} training images of "
            f"{data.where}, and {_FEWEST_DRAWN} are needed. Raise --fraction."
        )
    reported = whole.take(parts.report)
    require_learnable(whole, train, data.where)
    require_scorable(reported, data.metric, data.where)

    def solve(features: Features) -> tuple[Tensor, Tensor]:
        probe = Probe(whole, features, settings, data.metric, device)
        blocks = pooling.blocks(features, parts.report)
        chance = np.random.default_rng(settings.seed)
        held = max(2, round(settings.held_out * count))  # these count against the budget of labels
        scores, weights = [], []
        for _ in progress(range(settings.draws), "Fitting draws"):
            drawn = chance.choice(train, count, replace=False)
            heads, _ = probe.fit(pooling, drawn[held:], drawn[:held])
            scores.append([x[data.metric] for x in score_all(heads(blocks), reported).values()])
            weights.append(heads.weights)
        return torch.tensor(scores, dtype=torch.float64), torch.stack(weights)

    about = {
        "task": "low-shot",
        "split": parts.report_split,
        "metric": data.metric,
        "images": {"fit": count, "report": len(parts.report)},
        "fit": {
            "draws": settings.draws,
            "fraction": settings.fraction,
            "fusion": settings.fusion_method,
        },
    }
    drawn_from = Parts(train.tolist(), [], parts.report, parts.report_split)
    return _Experiment(data, drawn_from, about, solve)


def _results(readout: Readout, metric: str, scores: Tensor, weights: Tensor) -> dict[str, Any]:
    ensemble = readout.ensemble
    by_branch = dict(zip([*ensemble.names, "fused"], scores.T, strict=True))
    means = {name: {metric: own.mean().item()} for name, own in by_branch.items()}
    intervals = {name: interval(own) for name, own in by_branch.items()}
    return {
        **headline(means, metric),
        "weights": weights.mean(dim=0).tolist(),
        "classes": readout.names,
        "branches": ensemble.names,
        "sources": ensemble.sources,
        "backbone": ensemble.spec.origin,
        "ensemble": ensemble.spec.label,
        "licences": ensemble.licences,
        "scores": means,
        "intervals": {**intervals, "gain": interval(by_branch["fused"] - by_branch["baseline"])},
    }
