"""From kept features to fitted heads: which features to read, and the stacked fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_core.models.features import FeatureExtractor
from qd4v_core.progress import progress
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.estimators import StackedClassifier, StackedRegressor
from qd4v_tools.readout.features import Features, Pooling
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.solvers.logistic import sweep_logistic
from qd4v_tools.readout.solvers.ridge import sweep_ridge

_GRIDS = (1, 2, 4)
_LARGEST_DECOMPOSITION = 6000


def candidates(settings: Settings, ensemble: FeatureExtractor, images: int) -> list[Pooling]:
    """The poolings that the settings leave open and the memory allows, the smallest first."""
    plain = settings.published or settings.method != "probe"
    stages = [settings.stages] if settings.stages != "auto" else ["last", "both"][: 2 - plain]
    grids = (
        [settings.grid] if settings.grid else _GRIDS[: 1 if plain or settings.views > 1 else None]
    )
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


def choose_pooling(
    poolings: Sequence[Pooling],
    features: Features,
    data: Data,
    rows: tuple[np.ndarray, np.ndarray],
    device: torch.device,
) -> tuple[Pooling, dict[str, float]]:
    """By the baseline's held-out likelihood or R². Also gives the score of each that was tried."""
    fit, held_out = rows
    if data.kind == "classes":
        held_out = held_out[np.isin(data.targets[held_out], data.targets[fit])]
    if len(poolings) == 1 or not len(held_out):
        return poolings[0], {}
    both = np.concatenate([fit, held_out])
    known = data.targets[both]
    if data.kind == "classes":
        known = np.unique(known, return_inverse=True)[1]
    targets, scores = torch.tensor(known, device=device), {}
    baseline = {part: values[-1:] for part, values in features.items()}
    for pooling in progress(poolings, "Choosing features"):
        inputs = (pooling.blocks(baseline, both)[0] * _scales(pooling, features, fit)).to(device)
        train, held = ((inputs[x], targets[x]) for x in (slice(len(fit)), slice(len(fit), None)))
        if data.kind == "classes":
            scores[pooling] = sweep_logistic(train, held, int(known.max()) + 1).score
        else:
            scores[pooling] = sweep_ridge(train, held).score
    return max(scores, key=scores.__getitem__), {str(x): score for x, score in scores.items()}


def probe(
    pooling: Pooling,
    features: Features,
    data: Data,
    rows: tuple[np.ndarray, np.ndarray],
    settings: Settings,
    device: torch.device,
    metric: str,
) -> tuple[StackedHeads, dict[str, Any]]:
    """`rows` are those to fit and those held out. Also gives a record of the fit."""
    both, scales = np.concatenate(rows), _scales(pooling, features, rows[0])
    blocks = pooling.blocks(features, both).mul_(scales)
    X, held = blocks.transpose(0, 1).flatten(1).numpy(), np.arange(len(both)) >= len(rows[0])
    options: dict[str, Any] = {
        "blocks": len(blocks),
        "protocol": settings.protocol,
        "fusion": settings.fusion_method,
        "fused": settings.fused(len(blocks)),
        "refit": settings.refit and settings.method == "probe",
        "device": str(device),
    }
    del blocks
    targets = data.targets[both]
    if data.kind == "classes":
        per_class = metric == "mean_per_class"
        model = StackedClassifier(**options).fit(X, targets, held, per_class=per_class)
        heads = model.heads_.widened(torch.tensor(model.classes_), len(data.names), scales)
    else:
        known = ~np.isnan(targets).all(axis=0)
        model = StackedRegressor(**options).fit(X, targets[:, known], held)
        heads = model.heads_.widened(torch.tensor(np.flatnonzero(known)), len(known), scales)
    return heads, {"penalties": model.penalties_, "refit": options["refit"]}


def _scales(pooling: Pooling, features: Features, rows: np.ndarray) -> Tensor:
    """Factors (d,) that give each of two stages a total variance of one, by the baseline's."""
    parts = [features[part][-1] for part in pooling.parts]
    if len(parts) == 1:
        return torch.ones(parts[0].shape[1])
    spreads = (x[rows].var(dim=0, correction=0).sum().clamp(min=1e-20) for x in parts)
    return torch.cat([v.rsqrt().expand(x.shape[1]) for v, x in zip(spreads, parts, strict=True)])
