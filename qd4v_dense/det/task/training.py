"""``qd4v train-det``: check everything, train, fit the fusion, save, score and report."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from qd4v_core import runs
from qd4v_core.data.learnt import write_without_score
from qd4v_core.data.placement import require_apart
from qd4v_core.data.roles import Parts
from qd4v_core.data.split_records import began_with
from qd4v_core.errors import InputError, require
from qd4v_core.models.loading import files_of_sources
from qd4v_core.progress import in_words, log
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.storage.checkpoints import write_checkpoint
from qd4v_dense.data.boxes.data import fingerprint_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.prelabels.origin import CLASS_NUMBERS
from qd4v_dense.det.config import sources_of, tiling_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task import checkpoints
from qd4v_dense.det.task.costs import seconds_needed
from qd4v_dense.det.task.curve import learning_curve
from qd4v_dense.det.task.evaluation import score_and_report
from qd4v_dense.det.task.folds import cross_validate, describe_folds, fuse, load_final
from qd4v_dense.det.task.inference import Detected
from qd4v_dense.det.task.kept_folds import KeptFolds
from qd4v_dense.det.task.launching import Launch, run_job
from qd4v_dense.det.task.preparation import (
    MAY_CHANGE,
    Choices,
    Prepared,
    identify,
    on_trial,
    prepare,
    try_a_step,
)
from qd4v_dense.det.task.settings import check_config, keys_given, read_config
from qd4v_dense.det.task.store import Detector, save_detector
from qd4v_dense.det.task.trainer import Job
from qd4v_dense.det.task.voting import detect_for_fitting

_WORTH_TIMING = 50  # iterations


def train_detector(
    config: Path,
    options: Mapping[str, Any],
    run: Path,
    how: Launch,
    *,
    device: torch.device,
    overwrite: bool,
    resume: bool,
    defaults: Path,
    choose_size: bool = False,
) -> dict[str, Any]:
    """With several machines, the first owns the run, and the others give an empty result.

    Keys that `config` and `options` leave to the config `defaults` may be chosen from the data.
    """
    cfg = read_config(config, options)
    choices = Choices(keys_given(cfg, options, config, defaults), choose_size)
    cfg = settle(cfg, run, how, device)
    if resume and (split_by := began_with(run)):
        cfg.QD4V.DATA.SPLIT_BY = split_by
    if how.machine_rank == 0:
        inputs = [*files_of_sources(sources_of(cfg)), *filter(None, [cfg.MODEL.WEIGHTS])]
        require_apart(run, [cfg.QD4V.DATA.ROOT or None], resume)
        runs.check_free(run, "train-det", overwrite=overwrite, resume=resume, inputs=inputs)
    prepared = prepare(cfg, config, choices, run if resume else None)
    model, parts, splitter, *_ = prepared
    shorten_warm_up(cfg)
    try_a_step(cfg, config, model.to(device), parts.fit)
    cfg.freeze()
    start = checkpoints.last_checkpoint(run) if resume else None
    job = Job(cfg, parts.fit, parts.held_out, run, identify(cfg, model, parts), start)
    done = _iterations_done(job)
    if how.machine_rank:
        if done < cfg.SOLVER.MAX_ITER:
            run_job(job, model, how, device)
        return {}

    with runs.own_run(run, "train-det", overwrite=overwrite, resume=resume):
        splitter.record(parts).write(run)
        runs.make_folder(run / runs.D2_EVENTS)
        runs.write_text(run / "config.yaml", cfg.dump(allow_unicode=True))
        _announce(cfg, model, parts, how, done)
        kept = KeptFolds(run, job.identity)
        out_of_fold = cross_validate(cfg, model, parts.folds, how, kept) if parts.folds else None
        if done < cfg.SOLVER.MAX_ITER:
            run_job(job, model, how, device)
        detector = _finish(job, prepared, out_of_fold)
        if not (parts.report or parts.folds):
            return write_without_score(run, "detection", "AP", detector.classes, detector.record)
        truths, found = (parts.report, None) if parts.report else (parts.out_of_fold, out_of_fold)
        rule = cfg.QD4V.DATA.RULE
        return score_and_report(detector, truths, parts.report_split, rule, run, found)


def settle(cfg: CfgNode, run: Path, how: Launch, device: torch.device) -> CfgNode:
    how.check(device)
    check_config(cfg)
    cfg = DefaultTrainer.auto_scale_workers(cfg, how.processes)
    batch, expected = cfg.SOLVER.IMS_PER_BATCH, f"a multiple of the {how.processes} processes"
    require(batch % how.processes == 0, "SOLVER.IMS_PER_BATCH", batch, expected)
    folds, machines = cfg.QD4V.DATA.FOLDS, how.num_machines
    require(machines == 1 or not folds, "--num-machines", machines, "1 with --folds")
    if cfg.SOLVER.AMP.ENABLED and device.type != "cuda":
        raise InputError("Detectron2's mixed precision needs a GPU. Leave out --amp.")
    require(-1 <= cfg.SEED < 2**32, "SEED", cfg.SEED, "from 0 to 2^32 - 1")
    cfg.SEED, cfg.MODEL.DEVICE, cfg.OUTPUT_DIR = max(0, cfg.SEED), str(device), str(run.resolve())
    return cfg


def shorten_warm_up(cfg: CfgNode) -> None:
    """A warm-up to the very end is one that Detectron2's schedules cannot build."""
    if cfg.SOLVER.WARMUP_ITERS >= cfg.SOLVER.MAX_ITER:
        cfg.SOLVER.WARMUP_ITERS = cfg.SOLVER.MAX_ITER // 2
        log.info(f"The warm-up is cut to {cfg.SOLVER.WARMUP_ITERS} iterations, half of the run.")


def _iterations_done(job: Job) -> int:
    if job.resume is None:
        return 0
    checkpoint = checkpoints.read_checkpoint(job.resume)
    runs.require_same(job.run, checkpoint["qd4v"]["identity"], job.identity, MAY_CHANGE)
    done, most = checkpoint["iteration"] + 1, job.cfg.SOLVER.MAX_ITER
    require(done <= most, "SOLVER.MAX_ITER", most, f"at least the {done} that are done")
    return done


def _announce(
    cfg: CfgNode, model: QDRCNN, parts: Parts[GroundTruth], how: Launch, done: int
) -> None:
    where = cfg.MODEL.DEVICE if how.processes == 1 else f"{how.processes} processes"
    names = branch_titles(model.backbone.branch_names, model.backbone.extractor.sources).values()
    log.info(
        f"{len(cfg.QD4V.DATA.CLASSES)} classes. {parts} "
        f"Branches: {', '.join(names)}. "
        f"Training for {cfg.SOLVER.MAX_ITER} iterations of {cfg.SOLVER.IMS_PER_BATCH} on {where}."
    )
    if done:
        log.info(f"Resuming after iteration {done}.")
    if cfg.QD4V.PRESET and cfg.SOLVER.MAX_ITER - done >= _WORTH_TIMING:
        with on_trial(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")
            seconds = seconds_needed(Batches(cfg, model, parts.fit, done), parts, how.processes)
        log.info(f"This will take about {in_words(seconds)}, or less if maps are in the cache.")


def _finish(job: Job, prepared: Prepared, out_of_fold: Detected | None) -> Detector:
    """The final weights get their fusion, and are stored for us and for Detectron2."""
    model, parts, _, known_by, numbers = prepared
    cfg, run, checkpoint = job.cfg, job.run, load_final(job, model)
    unseen = parts.held_out or parts.out_of_fold
    found = out_of_fold or detect_for_fitting(model, cfg, unseen)
    fit = fuse(cfg, model, found, unseen)
    fit["in_tiles"] = any(tiling_of(cfg).cuts(truth.size) for truth in parts.fit)
    record: dict[str, Any] = {
        "fit": {**fit, "iterations": cfg.SOLVER.MAX_ITER, "freeze_at": model.backbone.freeze_at},
        "pictures": {"fit": len(parts.fit), "held_out": len(parts.held_out)},
        "twins_left_out": len(parts.left_out),
        "report_fingerprint": fingerprint_boxes(known_by),
        CLASS_NUMBERS: numbers,
        "learning_curve": learning_curve(cfg, model.eval(), parts.fit),
    }
    if out_of_fold is not None:
        names = model.backbone.branch_names
        record["cross_validation"] = describe_folds(cfg, names, out_of_fold, parts)
        record["folds"] = 0 if parts.report else len(parts.folds)
    detector = Detector(model.eval(), cfg, record)
    save_detector(detector, run)
    write_checkpoint(run / runs.D2_MODEL, {**checkpoint, "model": model.state_dict()})
    runs.remove_checkpoints(run)
    return detector
