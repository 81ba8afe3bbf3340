"""Fits a detector: trains its branches, and then fits their fusion on images they have not seen."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from detectron2.config import CfgNode

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.pipeline.task import Record, Resources
from qd4v_core.progress import log
from qd4v_core.storage.checkpoints import FORMAT, Checkpoints, encode_checkpoint
from qd4v_dense.boxes.fitting import HeldOut, fit_fusion
from qd4v_dense.data.boxes.data import fingerprint_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.prelabels.origin import CLASS_NUMBERS
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.rcnn import QDRCNN, Detected
from qd4v_dense.det.task.curve import learning_curve
from qd4v_dense.det.task.inference import detect_all
from qd4v_dense.det.task.reading import BoxSet
from qd4v_dense.det.task.settings import Values, variant
from qd4v_dense.det.task.store import Detector, load_weights, read_checkpoint
from qd4v_dense.det.task.trainer import train
from qd4v_dense.det.task.voting import with_votes


def fit_final(
    built: Detector, data: BoxSet, parts: Parts[GroundTruth], resources: Resources[Detected]
) -> Detector:
    """Only the first process's detector gets a record."""
    model = _copy_of(built.model)
    cfg, path = built.cfg, built.resume_from
    if path is not None and built.done == cfg.SOLVER.MAX_ITER:
        load_weights(model, read_checkpoint(path)["model"], path)
    else:
        train(cfg, model, parts, resources, path)
        path = resources.checkpoints.last()
    if parts.folds:
        fit = _fuse(cfg, model, parts.out_of_fold, resources.out_of_fold, resources)
    else:
        fit = _fuse_on_held_out(cfg, model, parts.held_out, resources)
    if not resources.processes.main or path is None:
        return Detector(model.eval(), cfg)
    fit["in_tiles"] = any(tiling_of(cfg).cuts(truth.size) for truth in parts.fit)
    record = {
        "fit": {**fit, "iterations": cfg.SOLVER.MAX_ITER, "freeze_at": model.backbone.freeze_at},
        CLASS_NUMBERS: data.class_numbers,
        "learning_curve": learning_curve(
            cfg, model.eval(), parts.fit, data.splitter, resources.bank
        ),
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
    if kept is not None and kept["qd4v"].get("identity") == identity:
        log.info("This fold was trained before, and is only scored again.")
        load_weights(model, {**model.state_dict(), **kept["model"]}, path)
    else:
        with Checkpoints.temporary() as scratch:
            train(cfg, model, parts, replace(resources, checkpoints=scratch))
        if resources.processes.main:
            header = {"format": FORMAT, "identity": identity}
            folder.write(path.name, encode_checkpoint({"model": _learnt(model), "qd4v": header}))
    return Detector(model, cfg, {"fit": _fuse_on_held_out(cfg, model, parts.held_out, resources)})


def _learnt(model: QDRCNN) -> dict[str, torch.Tensor]:
    """All but the backbone's frozen tensors, which are most of the model."""
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name in trained or not name.startswith("backbone.")
    }


def _copy_of(model: QDRCNN) -> QDRCNN:
    """To train, so that each fit starts from the same weights. A frozen backbone is shared."""
    shared = {id(model.backbone): model.backbone} if model.backbone.frozen else {}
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


def _fuse_on_held_out(
    cfg: CfgNode, model: QDRCNN, truths: Sequence[GroundTruth], resources: Resources[Detected]
) -> Record:
    model.fusion.reset()  # so that an earlier fit plays no part
    found = detect_all(model, cfg, truths, resources, each=False)
    found = with_votes(model, cfg, truths, found, resources.bank)
    return _fuse(cfg, model, truths, found, resources)


@torch.no_grad()
def _fuse(
    cfg: CfgNode,
    model: QDRCNN,
    truths: Sequence[GroundTruth],
    found: Sequence[Detected],
    resources: Resources[Detected],
) -> Record:
    """The first process has what was `found`, and fits the fusion for all."""
    fit = _fit_fusion(cfg, model, truths, found) if resources.processes.main else {}
    resources.processes.broadcast(model.fusion.to(model.device).buffers())
    return fit


def _fit_fusion(
    cfg: CfgNode, model: QDRCNN, truths: Sequence[GroundTruth], found: Sequence[Detected]
) -> Record:
    settings, names = cfg.QD4V.FUSION, model.backbone.branch_names
    used = [i for i, name in enumerate(names) if settings.BASELINE or name != "baseline"] or [0]
    informed = any(truth.wanted.any() for truth in truths)
    model.fusion.overlap.fill_(settings.IOU_THRESH)
    held_out = HeldOut(
        [own.branches for own in found],
        truths,
        len(cfg.QD4V.DATA.CLASSES),
        cfg.QD4V.DATA.RULE,
        [vote for own in found for vote in own.votes],
        cfg.TEST.KEYPOINT_OKS_SIGMAS,
    )
    fit = fit_fusion(
        model.fusion.cpu(),
        held_out,
        used=used,
        method=settings.METHOD if informed else "equal",
        shrinkage=settings.SHRINKAGE,
        calibrate=settings.CALIBRATE and informed,
    )
    for subset in fit["subsets"]:
        subset["branches"] = [names[index] for index in subset["branches"]]
    return fit
