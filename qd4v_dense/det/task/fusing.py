"""Fits a detector's fusion, and then its refiner, on images that its branches have not seen.

Every process calls these. The first fits for all, and only it gets a record.
"""

import math
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode

from qd4v_core.pipeline.task import Record, Resources
from qd4v_core.progress import log
from qd4v_dense.boxes.fitting import HeldOut, fit_fusion
from qd4v_dense.boxes.outlines import Rule, refined
from qd4v_dense.boxes.refiner import doing
from qd4v_dense.boxes.refiner_fitting import fit_rule
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.rcnn import QDRCNN, Detected
from qd4v_dense.det.task.inference import detect_all
from qd4v_dense.det.task.voting import with_votes

_OUTLINED_IMAGES, _OUTLINED_OBJECTS = 50, 800  # about the most that a refiner is fitted on


def fuse_on_held_out(
    cfg: CfgNode, model: QDRCNN, truths: Sequence[GroundTruth], resources: Resources[Detected]
) -> Record:
    model.fusion.reset()  # so that an earlier fit plays no part
    with doing(model.refiner, "nothing"):
        found = detect_all(model, cfg, truths, resources, each=False)
    found = with_votes(model, cfg, truths, found, resources.bank)
    fit = _fuse(cfg, model, truths, found, resources)
    if model.refiner is None:
        return fit
    sample = truths[:: _step(truths)]
    with doing(model.refiner, "outlining"):
        outlined = [own.fused for own in detect_all(model, cfg, sample, resources, each=False)]
    return _with_refiner(fit, cfg, model, sample, outlined, resources)


def fuse_out_of_fold(
    cfg: CfgNode, model: QDRCNN, truths: Sequence[GroundTruth], resources: Resources[Detected]
) -> Record:
    """From what `detect_out_of_fold` gave."""
    fit = _fuse(cfg, model, truths, resources.out_of_fold, resources)
    outlined = [own.outlined for own in resources.out_of_fold if own.outlined is not None]
    step = _step(truths)
    return _with_refiner(fit, cfg, model, truths[::step], outlined[::step], resources)


def detect_out_of_fold(
    cfg: CfgNode, model: QDRCNN, truths: Sequence[GroundTruth], resources: Resources[Detected]
) -> list[Detected]:
    """With all that the final fusion and refiner are fitted on."""
    with doing(model.refiner, "outlining"):
        found = detect_all(model, cfg, truths, resources)
    if model.refiner is not None:
        rule = model.refiner.rule
        found = [x._replace(fused=refined(x.fused, rule), outlined=x.fused) for x in found]
    return with_votes(model, cfg, truths, found, resources.bank)


def _step(truths: Sequence[GroundTruth]) -> int:
    objects = sum(len(truth.boxes) for truth in truths)
    step = round(max(1, len(truths) / _OUTLINED_IMAGES, objects / _OUTLINED_OBJECTS))
    return min(step, math.ceil(len(truths) / 4))  # a few crowded images still differ


def _with_refiner(
    fit: Record,
    cfg: CfgNode,
    model: QDRCNN,
    truths: Sequence[GroundTruth],
    outlined: Sequence[Detections],
    resources: Resources[Detected],
) -> Record:
    if model.refiner is None:
        return fit
    if resources.processes.main:
        data = cfg.QD4V.DATA
        calibrate = cfg.QD4V.FUSION.CALIBRATE
        rule, record = fit_rule(outlined, truths, len(data.CLASSES), data.RULE, calibrate)
        model.refiner.follow(rule)
        record["threshold_before"] = fit["threshold"]
        fit = {**fit, "threshold": record.pop("threshold", fit["threshold"])}
        source = model.refiner.sam.encoder.spec.origin
        fit["refiner"] = {"source": source, **model.refiner.rule._asdict(), **record}
        _log_refiner(rule, record)
    resources.processes.broadcast([model.refiner.settings])
    return fit


def _log_refiner(rule: Rule, record: Record) -> None:
    if not rule.has_weight:
        log.info("SAM 2's outlines do not raise the held-out AP, so they change no box.")
        return
    changes = (
        f"{kind} AP from {before:.1f} to {record['after'][kind]:.1f}"
        for kind, before in record["before"].items()
    )
    log.info(f"On the images that it was fitted on, SAM 2 takes {' and '.join(changes)}.")


@torch.no_grad()
def _fuse(
    cfg: CfgNode,
    model: QDRCNN,
    truths: Sequence[GroundTruth],
    found: Sequence[Detected],
    resources: Resources[Detected],
) -> Record:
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
