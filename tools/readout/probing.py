"""From kept features to fitted heads: which features to read, and the stacked fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_core.data.parts import Parts
from qd4v_core.data.roles import Splitter
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.progress import progress
from qd4v_core.reporting.learning_curves import as_curve
from qd4v_core.reporting.resampling import Resampler
from qd4v_tools.readout.data.dataset import Data, Rows
from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor
from qd4v_tools.readout.features import Features, Pooling
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.scoring import resampled
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.solvers.logistic import sweep_logistic
from qd4v_tools.readout.solvers.ridge import sweep_ridge

_LARGEST_DECOMPOSITION = 6000
_MOST_FOR_A_CURVE = 10_000  # images


def candidates(settings: Settings, ensemble: FeatureExtractor, images: int) -> list[Pooling]:
    """The poolings that the settings leave open and the memory allows, the smallest first."""
    plain = settings.published or settings.method != "probe"
    stages = ["last"] if plain else ["last", "both"]
    if settings.stages != "auto":
        stages = [settings.stages]
    grids = [1] if plain or settings.views > 1 else [1, 2, 4]
    if settings.grid:
        grids = [settings.grid]
    found: list[Pooling] = []
    for pooling in (Pooling(own, grid) for grid in grids for own in stages):
        parts = {part for each in (*found, pooling) for part in each.parts}
        kept = sum(part.copies(ensemble) * part.width(ensemble) for part in parts)
        width = sum(part.width(ensemble) for part in pooling.parts)
        # All parts in float32, two copies of what the heads read, and one branch's in float64.
        needed = images * (4 * kept + (8 * len(ensemble.names) + 16) * width)
        small = needed <= settings.memory_gb * 1e9 and min(images, width) <= _LARGEST_DECOMPOSITION
        if small or not found:
            found.append(pooling)
    return found


@dataclass(frozen=True)
class Probe:
    """Fits heads on some rows of `data`. `features` has those of every row."""

    data: Data
    features: Features
    settings: Settings
    metric: str
    device: torch.device

    def choose_pooling(
        self, poolings: Sequence[Pooling], fit: Rows, held_out: Rows
    ) -> tuple[Pooling, dict[str, float]]:
        """By the baseline's held-out likelihood or R². Also gives the score of each."""
        classifies = self.data.kind == "classes"
        held_out = np.array(held_out, int)
        if classifies:
            held_out = held_out[np.isin(self.data.targets[held_out], self.data.targets[fit])]
        if len(poolings) == 1 or not len(held_out):
            return poolings[0], {}
        rows = np.concatenate([fit, held_out])
        known = self.data.targets[rows]
        if classifies:
            known = np.unique(known, return_inverse=True)[1]
        targets = torch.tensor(known, device=self.device)
        baseline = {part: values[-1:] for part, values in self.features.items()}
        scores = {}
        for pooling in progress(poolings, "Choosing features"):
            scales = self._scales(pooling, fit)
            inputs = (pooling.blocks(baseline, rows)[0] * scales).to(self.device)
            train = (inputs[: len(fit)], targets[: len(fit)])
            held = (inputs[len(fit) :], targets[len(fit) :])
            if classifies:
                scores[pooling] = sweep_logistic(train, held, int(known.max()) + 1).score
            else:
                scores[pooling] = sweep_ridge(train, held).score
        best = max(scores, key=scores.__getitem__)
        return best, {str(pooling): score for pooling, score in scores.items()}

    def fit(
        self, pooling: Pooling, fit: Rows, held_out: Rows
    ) -> tuple[StackedHeads, dict[str, Any]]:
        """Also gives a record of the fit."""
        settings = self.settings
        rows = np.concatenate([fit, held_out]).astype(int)
        scales = self._scales(pooling, fit)
        blocks = pooling.blocks(self.features, rows).mul_(scales)
        options: dict[str, Any] = {
            "blocks": len(blocks),
            "protocol": settings.protocol,
            "fusion": settings.fusion_method,
            "fused": settings.fused(len(blocks)),
            "refit": settings.refit and settings.method == "probe",
            "device": str(self.device),
        }
        X = blocks.transpose(0, 1).flatten(1).numpy()
        del blocks
        targets = self.data.targets[rows]
        held = np.arange(len(rows)) >= len(fit)
        if self.data.kind == "classes":
            per_class = self.metric == "mean_per_class"
            model = StackedClassifier(**options).fit(X, targets, held, per_class=per_class)
            learnt = model.classes_
        else:
            learnt = np.flatnonzero(~np.isnan(targets).all(axis=0))
            model = StackedRegressor(**options).fit(X, targets[:, learnt], held)
        heads = model.heads_.widened(torch.tensor(learnt), len(self.data.names), scales)
        return heads, {"penalties": model.penalties_, "refit": options["refit"]}

    def learning_curve(
        self, pooling: Pooling, branch: int, parts: Parts[int], splitter: Splitter[int]
    ) -> dict[str, Any] | None:
        """Of one branch's head, fitted on more and more of the images."""
        if self.settings.published or not parts.held_out or len(parts.fit) > _MOST_FOR_A_CURVE:
            return None
        features = {}
        for part in pooling.parts:
            each = self.features[part]  # which has one copy of a map that the branches share
            features[part] = each[min(branch, len(each) - 1)][None]
        settings = replace(self.settings, fusion="equal", refit=False)
        alone = replace(self, features=features, settings=settings)
        scored = self.data.take(parts.held_out)
        resampler = Resampler(splitter.groups_of(parts.held_out))
        points = {}
        for rows in (parts.fit[::4], parts.fit[::2], parts.fit):
            if self.data.labels_differ(rows):
                heads, _ = alone.fit(pooling, rows, parts.held_out)
                predictions = heads(pooling.blocks(features, parts.held_out))[-1]
                points[len(rows)] = resampled(predictions, scored, self.metric, resampler.times)
        return as_curve(points, resampler, self.metric, "one linear head")

    def _scales(self, pooling: Pooling, rows: Rows) -> Tensor:
        """Factors (d,) that give each of two stages a total variance of one, by the baseline's."""
        stages = [self.features[part][-1] for part in pooling.parts]
        if len(stages) == 1:
            return torch.ones(stages[0].shape[1])
        scales = []
        for stage in stages:
            variance = stage[np.asarray(rows)].var(dim=0, correction=0).sum().clamp(min=1e-20)
            scales.append(variance.rsqrt().expand(stage.shape[1]))
        return torch.cat(scales)
