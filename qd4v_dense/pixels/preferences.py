"""Finds the invariances that a task prefers, with one small head for each family of views.

That head learns from the views alone, and is scored on plain images. With plain images to learn
from as well, so brief a head would hide even a loss of several points.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qd4v_core.models.features import Compute
from qd4v_core.parallel.lanes import advance_together
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import bar, log
from qd4v_core.reporting.resampling import Resampler
from qd4v_dense.pixels.detail_fitting import Learner, standardise
from qd4v_dense.pixels.families import views_of
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import LabelledViews, Pass, fill, offers_of
from qd4v_dense.pixels.samples import FeatureSamples, Sample
from qd4v_dense.pixels.scores import resampled_miou
from qd4v_dense.pixels.segmenter import ANEW, Segmenter
from qd4v_dense.pixels.solving import capacities_of

_ROWS = 60_000
_FOLDS, _FEWEST_IMAGES = 3, 4
USUAL = ("flip", "scale", "light")  # where nothing can be tried
# Of the plain head's score. A head that has only seen other scales always loses a little, yet gains
# by them. Views that only take information away must be nearly free.
_MOST_LOSS, _MOST_LOSS_OF = 0.1, {"scale": 0.25, "colour": 0.025, "blur": 0.025}
_STEPS, _BATCH, _WIDTH, _LR = 100, 256, 64, 0.003


def with_preferences(
    model: Segmenter,
    parts: Sequence[LabelledViews],
    settings: SolverSettings,
    seed: int,
    compute: Compute = ANEW,
) -> tuple[SolverSettings, dict[str, Any] | None]:
    """Settles each family that is ``'auto'``, and gives a record of the trial."""
    families, images = settings.families("auto"), sum(part.total for part in parts)
    if not families or not settings.views or images < _FEWEST_IMAGES:
        return _settled(settings, {name: name in USUAL for name in families}), None
    room = min(_ROWS, capacities_of(model, settings)[0][0])
    rows = sample_views(model, parts, families, room, seed, compute)
    blocks = [level[0] for level in model.columns().heads[-1]]
    steps, dtype = min(_STEPS, -(-settings.steps // 3)), model.training_dtype
    tallies = tallies_out_of_fold(rows, images, len(families), blocks, steps, dtype, seed)
    tallies = Processes.current(model.device).collect(tallies)[0]

    resampler = Resampler(range(images), _FOLDS)
    plain, *others = (resampled_miou(own, resampler.times) for own in tallies)
    if not np.isfinite(plain[0]):  # all the labels are in one fold
        return _settled(settings, {name: name in USUAL for name in families}), None
    changes = {name: own - plain for name, own in zip(families, others, strict=True)}
    record = {
        name: {"change": float(own[0]), "interval": resampler.of_difference(own)}
        for name, own in changes.items()
    }
    chosen = {
        name: bool(-own[0] <= _MOST_LOSS_OF.get(name, _MOST_LOSS) * plain[0])
        for name, own in changes.items()
    }
    said = ", ".join(f"{name} {own[0]:+.1f}" for name, own in changes.items())
    kept = ", ".join(name for name in families if chosen[name]) or "none"
    log.info(f"Learning from changed images moved a trial's mIoU by: {said}. Chose {kept}.")
    return _settled(settings, chosen), {
        "images": images,
        "plain": float(plain[0]),
        "families": record,
    }


def _settled(settings: SolverSettings, chosen: dict[str, Any]) -> SolverSettings:
    return replace(settings, **chosen)


def sample_views(
    model: Segmenter,
    parts: Sequence[LabelledViews],
    families: Sequence[str],
    rows: int,
    seed: int,
    compute: Compute,
) -> FeatureSamples:
    """The images as they are, and then one view of each from each family."""
    views = [*parts, *(views_of(part, [name], 1)[0] for name in families for part in parts)]
    read = partial(offers_of, model, [max(1, rows // sum(x.total for x in views))], compute)
    empty = Sample(rows, model.columns().width, model.num_classes, model.device, seed)
    passes = [Pass(x, read) for x in views]
    (found,) = fill([empty], passes, seed, Processes.current(model.device), "changed")
    standardise([found], model.columns().blocks)
    return found


@torch.no_grad()
def tallies_out_of_fold(
    rows: FeatureSamples,
    images: int,
    families: int,
    blocks: Sequence[slice],
    steps: int,
    dtype: torch.dtype,
    seed: int,
) -> np.ndarray:
    """(1 + families, images, 3, classes): each plain image's tally, from a head that learnt from
    the other folds' plain images, and then from one that had each family's views of those instead.

    A fold is a run of neighbouring images, since frames of one video look alike.
    """
    family, image = rows.images // images, rows.images % images
    fold = image * _FOLDS // images
    learners = {}
    for own, left_out in product(range(1 + families), fold.unique().tolist()):
        learnt = rows.only((family == own) & (fold != left_out))
        if learnt.counts.any():
            generator = torch.Generator().manual_seed(seed * 1009 + left_out)
            learners[own, left_out] = Learner([learnt], blocks, _WIDTH, dtype, generator)
    runs = [learner.run(steps, _LR, _BATCH) for learner in learners.values()]
    with bar("Trying views", len(runs) * steps) as shown:
        advance_together(runs, rows.features.device, shown.update)

    tallies = rows.counts.new_zeros(1 + families, images, 3, rows.counts.shape[1])
    for (own, left_out), learner in learners.items():
        scored = rows[(family == 0) & (fold == left_out)]
        if len(scored):
            tallies[own].index_add_(0, scored.images, _tallies(learner, scored))
    return tallies.double().cpu().numpy()


def _tallies(learner: Learner, rows: FeatureSamples) -> Tensor:
    """(rows, 3, classes): the true positive, true and predicted pixels that each stands for."""
    logits = learner.logits(rows) + learner.weights.log().to(learner.device)
    guess = torch.zeros_like(rows.counts).scatter_(1, logits.argmax(dim=1, keepdim=True), 1)
    predicted = guess * rows.counts.sum(dim=1, keepdim=True)
    return torch.stack([guess * rows.counts, rows.counts, predicted], dim=1)
