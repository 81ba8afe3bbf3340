"""Fits a detector: trains its branches, and then fits their fusion on images they have not seen."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import log
from qd4v_core.storage.checkpoints import FORMAT, Checkpoints, encode_checkpoint
from qd4v_dense.data.boxes.data import fingerprint_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.prelabels.origin import CLASS_NUMBERS
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import QDRCNN, Detected
from qd4v_dense.det.refining import NO_REFINER
from qd4v_dense.det.task.curve import learning_curve
from qd4v_dense.det.task.fusing import fuse_on_held_out, fuse_out_of_fold
from qd4v_dense.det.task.reading import BoxSet
from qd4v_dense.det.task.refit import Refit
from qd4v_dense.det.task.settings import Values, variant
from qd4v_dense.det.task.store import Detector, load_weights, read_checkpoint
from qd4v_dense.det.task.trainer import train


def fit_final(
    built: Detector, data: BoxSet, parts: Parts[GroundTruth], resources: Resources[Detected]
) -> Detector:
    """Only the first process's detector gets a record."""
    model = _copy_of(built.model)
    cfg, path = built.cfg, built.resume_from
    checkpoint = None if path is None else read_checkpoint(path)
    fuse = partial(fuse_on_held_out, cfg, model, parts.held_out, resources)
    refit = Refit.of(cfg, fuse, checkpoint) if parts.held_out else Refit(None)
    if path is not None and checkpoint is not None and built.done == cfg.SOLVER.MAX_ITER:
        load_weights(model, checkpoint["model"], path)
        batches = Batches(cfg, model, parts.fit, bank=resources.bank)
    else:
        del checkpoint
        batches = train(cfg, model, parts, resources, path, refit)
        path = resources.checkpoints.last()
    if parts.folds:
        fit = fuse_out_of_fold(cfg, model, parts.out_of_fold, resources)
    else:
        fit = fuse() if refit.fit is None else dict(refit.fit)
    if model.refiner is not None and not model.refiner.runs:
        model.refiner, cfg = None, variant(cfg, NO_REFINER)
    if not resources.processes.main or path is None:
        return Detector(model.eval(), cfg)
    fit["in_tiles"] = any(tiling_of(cfg).cuts(truth.size) for truth in parts.fit)
    model.eval()
    record = {
        "fit": {**fit, "iterations": cfg.SOLVER.MAX_ITER, "freeze_at": model.backbone.freeze_at},
        CLASS_NUMBERS: data.class_numbers,
        "learning_curve": learning_curve(batches, parts.fit, data.splitter),
    }
    training = read_checkpoint(path)
    del training["model"]
    return Detector(model, cfg, record, training=training)


def fit_fold(
    built: Detector, parts: Parts[GroundTruth], resources: Resources[Detected]
) -> Detector:
    """The run keeps what it learns, which serves again with the same images and identity."""
    model = _copy_of(built.model)
    cfg = variant(built.cfg, _fold_schedule(built.cfg))
    folder = resources.checkpoints.folder(runs.FOLDS)
    path = folder.path / f"fold_{resources.fold}.pth"
    identity = {**resources.identity, "the fold's digest": fingerprint_boxes(parts.fit)}
    kept = read_checkpoint(path) if path.is_file() else None
    fuse = partial(fuse_on_held_out, cfg, model, parts.held_out, resources)
    if kept is not None and kept["qd4v"].get("identity") == identity:
        log.info("This fold was trained before, and is only scored again.")
        load_weights(model, {**model.state_dict(), **kept["model"]}, path)
        refit = Refit.of(cfg, fuse, {**kept, "iteration": cfg.SOLVER.MAX_ITER})
    else:
        refit = Refit.of(cfg, fuse, None)
        with Checkpoints.temporary() as scratch:
            train(cfg, model, parts, replace(resources, checkpoints=scratch), None, refit)
        if resources.processes.main:
            header = {"format": FORMAT, "identity": identity}
            state = {"model": _learnt(model), "qd4v": header, **refit.stored()}
            folder.write(path.name, encode_checkpoint(state))
    return Detector(model, cfg, {"fit": fuse() if refit.fit is None else refit.fit})


def _learnt(model: QDRCNN) -> dict[str, torch.Tensor]:
    """All but the frozen networks' tensors, which are most of the model."""
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name in trained or not name.startswith(("backbone.", "refiner.sam."))
    }


def _copy_of(model: QDRCNN) -> QDRCNN:
    """To train, so that each fit starts from the same weights. Frozen networks are shared."""
    shared: dict[int, Any] = {id(model.backbone): model.backbone} if model.backbone.frozen else {}
    if model.refiner is not None:
        shared[id(model.refiner.sam)] = model.refiner.sam
    return copy.deepcopy(model, shared)


def _fold_schedule(cfg: CfgNode) -> Values:
    """A fold sees each of its images about as often as the whole run does."""
    folds = cfg.QD4V.DATA.FOLDS
    fraction = 1 - 1 / folds if folds else 1
    iterations = max(1, round(fraction * cfg.SOLVER.MAX_ITER))
    return {
        "SOLVER.MAX_ITER": iterations,
        "SOLVER.CHECKPOINT_PERIOD": iterations,
        "SOLVER.STEPS": sorted({round(fraction * step) for step in cfg.SOLVER.STEPS}),
        "SOLVER.WARMUP_ITERS": int(fraction * cfg.SOLVER.WARMUP_ITERS),
        "TEST.EVAL_PERIOD": 0,
    }
