"""Trains all of a QDRCNN's detectors together, on Detectron2's loop, schedule and writers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import AMPTrainer, HookBase, SimpleTrainer, hooks
from detectron2.solver import build_lr_scheduler, get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter, TensorboardXWriter
from torch.nn.parallel import DistributedDataParallel

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.fitting.muon import Muon
from qd4v_core.progress import bar, log
from qd4v_core.stopping import stopping_cleanly
from qd4v_core.storage.checkpoints import Keeper
from qd4v_core.storage.ownership import claim, claiming_new
from qd4v_dense.boxes.precision import SCORES, Ranking
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.checkpoints import CheckpointHook, load_weights, read_checkpoint
from qd4v_dense.det.task.inference import detect_all


@dataclass(frozen=True)
class Job:
    """All that a training process is told. `resume` is the checkpoint to go on from."""

    cfg: CfgNode
    fit: Sequence[GroundTruth]
    held_out: Sequence[GroundTruth]
    run: Path
    identity: dict[str, Any]
    resume: Path | None


def build_optimiser(cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    options: dict[str, Any] = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY}
    if cfg.QD4V.OPTIMISER == "muon":
        return maybe_add_gradient_clipping(cfg, Muon)(groups, **options)
    # One pass over memory. A fused step unscales by itself, too late for clipping.
    if torch.__version__ >= "2.4" and not solver.AMP.ENABLED:
        options["fused"] = True
    if cfg.QD4V.OPTIMISER == "sgd":
        options.update(momentum=solver.MOMENTUM, nesterov=solver.NESTEROV)
    kind = torch.optim.SGD if cfg.QD4V.OPTIMISER == "sgd" else torch.optim.AdamW
    return maybe_add_gradient_clipping(cfg, kind)(groups, **options)


def train(job: Job, model: QDRCNN) -> None:
    """In each process. It leaves the final checkpoint in the run."""
    cfg, optimiser = job.cfg, build_optimiser(job.cfg, model)
    batches, wrapped = Batches(cfg, model, job.fit), model
    if comm.get_world_size() > 1:
        wrapped = DistributedDataParallel(model, broadcast_buffers=False)  # type: ignore[assignment]
    trainer = (AMPTrainer if cfg.SOLVER.AMP.ENABLED else SimpleTrainer)(wrapped, batches, optimiser)
    scheduler = build_lr_scheduler(cfg, optimiser)
    if job.resume is not None:
        batches.first = _resume(job.resume, trainer, model, scheduler)
    if batches.keeps:
        log.info(f"Keeping the backbone's maps for {batches.room} of {len(job.fit)} images.")
    batches.extract()

    trainer.register_hooks([_Seeds(cfg.SEED), hooks.IterationTimer()])
    # Without its state, so that a resumed run takes the schedule that its config now gives.
    trainer.register_hooks([hooks.CallbackHook(after_step=lambda t: _advance(t, scheduler))])
    try:
        with stopping_cleanly() as stop:
            keeper, period = Keeper(job.run, job.identity), cfg.SOLVER.CHECKPOINT_PERIOD
            trainer.register_hooks([CheckpointHook(model, keeper, period, stop)])
            if comm.is_main_process():
                watcher = hooks.CallbackHook(after_step=lambda t: _watch(t, job, model))
                trainer.register_hooks([watcher, _Bar(), hooks.PeriodicWriter(_writers(job))])
            trainer.train(batches.first, cfg.SOLVER.MAX_ITER)
    except FloatingPointError:
        raise InputError(
            f"The loss became NaN or infinite at iteration {trainer.iter + 1}. Lower "
            f"SOLVER.BASE_LR (now {cfg.SOLVER.BASE_LR}), or raise SOLVER.WARMUP_ITERS. "
            "Then --resume goes on from the last good checkpoint, if there is one."
        ) from None


def _resume(path: Path, trainer: Any, model: QDRCNN, scheduler: Any) -> int:
    checkpoint = read_checkpoint(path)
    load_weights(model, checkpoint, path)
    state, first = checkpoint["trainer"], checkpoint["iteration"] + 1
    state["optimizer"]["param_groups"] = trainer.optimizer.state_dict()["param_groups"]
    if isinstance(trainer, AMPTrainer):
        state.setdefault("grad_scaler", trainer.grad_scaler.state_dict())
    trainer.load_state_dict(state)
    _set_lr(scheduler, first)
    return first


def _advance(trainer: Any, scheduler: Any) -> None:
    trainer.storage.put_scalar("lr", trainer.optimizer.param_groups[0]["lr"], smoothing_hint=False)
    if trainer.iter + 1 < trainer.max_iter:
        _set_lr(scheduler, trainer.iter + 1)


def _set_lr(scheduler: Any, iteration: int) -> None:
    scheduler.last_epoch = iteration
    for group, lr in zip(scheduler.optimizer.param_groups, scheduler.get_lr(), strict=True):
        group["lr"] = lr


def _watch(trainer: Any, job: Job, model: QDRCNN) -> None:
    """On the held-out images, never the reported ones."""
    cfg, done = job.cfg, trainer.iter + 1
    if cfg.TEST.EVAL_PERIOD > 0 and done % cfg.TEST.EVAL_PERIOD == 0:
        fused = detect_all(model, cfg, [truth.image for truth in job.held_out], False).fused
        ranking = Ranking(fused, job.held_out, len(cfg.QD4V.DATA.CLASSES), cfg.QD4V.DATA.RULE)
        scores = dict(zip(SCORES, ranking.means().tolist(), strict=True))
        for name, score in scores.items():
            trainer.storage.put_scalar(f"held_out/{name}", score, smoothing_hint=False)
        log.info(f"Iteration {done}: held-out AP {scores['AP']:.1f}, AP50 {scores['AP50']:.1f}.")


def _writers(job: Job) -> list[Any]:
    folder = job.run / runs.D2_EVENTS
    claim(folder / runs.METRICS)
    writers = [CommonMetricPrinter(job.cfg.SOLVER.MAX_ITER), JSONWriter(str(folder / runs.METRICS))]
    if importlib.util.find_spec("tensorboard"):
        with claiming_new(folder):
            board = TensorboardXWriter(str(folder))
            board._writer.flush()  # later builds of Detectron2 open its file on first use
        writers.append(board)
    return writers


class _Seeds(HookBase):
    """Anchors and proposals are sampled from a seed of the iteration, so resuming is exact."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def before_step(self) -> None:
        words = [self.seed, 2, self.trainer.iter, comm.get_rank()]
        torch.manual_seed(int(np.random.default_rng(words).integers(2**32)))


class _Bar(HookBase):
    def before_train(self) -> None:
        self.shown = bar("Training", self.trainer.max_iter, self.trainer.start_iter)

    def after_step(self) -> None:
        loss = self.trainer.storage.history("total_loss").median(20)
        self.shown.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.shown.update()

    def after_train(self) -> None:
        self.shown.close()
