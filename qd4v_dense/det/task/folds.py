"""Trains a detector fold by fold, on maps that the cache keeps between them."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from qd4v_core import runs
from qd4v_core.data.roles import Parts
from qd4v_core.progress import log
from qd4v_core.reporting.reports import headline
from qd4v_core.reporting.resampling import Resampler
from qd4v_core.reporting.verdicts import describe_out_of_fold
from qd4v_core.stopping import Stopped
from qd4v_dense.boxes.fitting import HeldOut, fit_fusion
from qd4v_dense.boxes.intervals import intervals_of
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task import checkpoints
from qd4v_dense.det.task.inference import Detected, detect_all
from qd4v_dense.det.task.kept_folds import KeptFolds
from qd4v_dense.det.task.launching import Launch, run_job
from qd4v_dense.det.task.reading import splitter_of
from qd4v_dense.det.task.trainer import Job
from qd4v_dense.det.task.voting import collect_votes, detect_for_fitting


def cross_validate(
    cfg: CfgNode,
    model: QDRCNN,
    folds: Sequence[Parts[GroundTruth]],
    how: Launch,
    kept: KeptFolds | None = None,
) -> Detected:
    """What is found in all the folds' images, in their order. `model` is left as it was.

    A fold sees each of its images about as often as the whole run does.
    """
    own, start = cfg.clone(), copy.deepcopy(model.state_dict())
    own.defrost()
    solver, fraction = own.SOLVER, 1 - 1 / len(folds)
    solver.MAX_ITER = solver.CHECKPOINT_PERIOD = max(1, round(fraction * solver.MAX_ITER))
    solver.STEPS = tuple(sorted({round(fraction * step) for step in solver.STEPS}))
    solver.WARMUP_ITERS, own.TEST.EVAL_PERIOD = int(fraction * solver.WARMUP_ITERS), 0
    found = Detected([], [])
    for number, fold in enumerate(folds, 1):
        log.info(
            f"Fold {number} of {len(folds)}: {len(fold.fit)} images to fit, {len(fold.held_out)} "
            f"held out, {len(fold.report)} to score."
        )
        if kept is not None and kept.load(number, fold.fit, model):
            log.info("This fold was trained before, and is only scored again.")
        else:
            _train_fold(own, model, fold, how)
            if kept is not None:
                kept.save(number, fold.fit, model)
        fuse(own, model, detect_for_fitting(model, own, fold.held_out), fold.held_out)
        scored = detect_all(model, own, [truth.image for truth in fold.report])
        votes = collect_votes(model, own, fold.report, scored.fused)
        found = Detected(
            found.fused + scored.fused, found.outputs + scored.outputs, [*found.votes, *votes]
        )
        model.load_state_dict(start)
    return found


def _train_fold(cfg: CfgNode, model: QDRCNN, fold: Parts[GroundTruth], how: Launch) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(cfg, fold.fit, fold.held_out, Path(scratch), {}, None)
        runs.make_folder(job.run / runs.D2_EVENTS)
        run_job(job, model, how, model.device)
        load_final(job, model)


def load_final(job: Job, model: QDRCNN) -> dict[str, Any]:
    """The weights that the job ended with, which other processes may have trained."""
    path = checkpoints.last_checkpoint(job.run)
    checkpoint = checkpoints.read_checkpoint(path) if path else {"iteration": -1}
    if path is None or checkpoint["iteration"] + 1 < job.cfg.SOLVER.MAX_ITER:
        raise Stopped  # the training processes were, and this one was not told
    checkpoints.load_weights(model, checkpoint, path)
    return checkpoint


@torch.no_grad()
def fuse(
    cfg: CfgNode, model: QDRCNN, found: Detected, truths: Sequence[GroundTruth]
) -> dict[str, Any]:
    """Fits the model's fusion on what its branches found in images that they had not seen."""
    settings, names = cfg.QD4V.FUSION, model.backbone.branch_names
    used = [i for i, name in enumerate(names) if settings.BASELINE or name != "baseline"] or [0]
    informed = any(truth.wanted.any() for truth in truths)
    model.fusion.overlap.fill_(settings.IOU_THRESH)
    data, sigmas = cfg.QD4V.DATA, cfg.TEST.KEYPOINT_OKS_SIGMAS
    fit = fit_fusion(
        model.fusion.cpu(),
        HeldOut(found.outputs, truths, len(data.CLASSES), data.RULE, found.votes, sigmas),
        used=used,
        method=settings.METHOD if informed else "equal",
        shrinkage=settings.SHRINKAGE,
        calibrate=settings.CALIBRATE and informed,
    )
    for subset in fit["subsets"]:
        subset["outputs"] = [names[index] for index in subset["outputs"]]
    model.fusion.to(model.device)
    return fit


def describe_folds(
    cfg: CfgNode, names: Sequence[str], found: Detected, parts: Parts[GroundTruth]
) -> dict[str, Any]:
    truths, judging = parts.out_of_fold, (len(cfg.QD4V.DATA.CLASSES), cfg.QD4V.DATA.RULE)
    rankings = {k: Ranking(own, truths, *judging) for k, own in found.by_name(names).items()}
    scores = headline({name: ranking.summary() for name, ranking in rankings.items()}, "AP")
    fused = iter(found.fused)
    alone = (Ranking([next(fused) for _ in x.report], x.report, *judging) for x in parts.folds)
    resampler = Resampler(groups_of(cfg, truths), len(parts.folds))
    interval = intervals_of({"fused": rankings["fused"]}, resampler)["fused"]["AP"]
    each = [float(ranking.means()[0]) for ranking in alone]
    return describe_out_of_fold(scores, "AP", each, interval, resampler)


def groups_of(cfg: CfgNode, truths: Sequence[GroundTruth]) -> list[str]:
    return splitter_of(cfg, {"train": truths}).groups_of(truths)
