"""Trains all of a QDRCNN's detectors together, on Detectron2's loop, schedule and writers."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import AMPTrainer, HookBase, SimpleTrainer, create_ddp_model, hooks
from detectron2.solver import LRMultiplier, build_lr_scheduler, get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter, JSONWriter, TensorboardXWriter

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.errors import InputError
from qd4v_core.fitting.muon import Muon
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import bar, log
from qd4v_core.stopping import Stop, stopping_cleanly
from qd4v_core.storage.checkpoints import Checkpoints, Keeper
from qd4v_core.storage.ownership import Folder
from qd4v_dense.boxes.precision import SCORES, Ranking
from qd4v_dense.boxes.refiner import doing
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.rcnn import QDRCNN, Detected
from qd4v_dense.det.task.inference import detect_all
from qd4v_dense.det.task.refit import Refit
from qd4v_dense.det.task.store import load_weights, read_checkpoint


def build_optimiser(cfg: CfgNode, model: QDRCNN) -> torch.optim.Optimizer:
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
        return maybe_add_gradient_clipping(cfg, Muon)(groups, **options, dtype=model.dtype)
    # One pass over memory. A fused step unscales by itself, too late for clipping.
    if torch.__version__ >= "2.4" and not solver.AMP.ENABLED:
        options["fused"] = True
    if cfg.QD4V.OPTIMISER == "sgd":
        options.update(momentum=solver.MOMENTUM, nesterov=solver.NESTEROV)
    kind = torch.optim.SGD if cfg.QD4V.OPTIMISER == "sgd" else torch.optim.AdamW
    return maybe_add_gradient_clipping(cfg, kind)(groups, **options)


def train(
    cfg: CfgNode,
    model: QDRCNN,
    parts: Parts[GroundTruth],
    resources: Resources[Detected],
    resume_from: Path | None = None,
    refit: Refit | None = None,
) -> Batches:
    """In each process. It leaves the final checkpoint among those of the `resources`. With a
    `refit`, the held-out images are fitted on too, once they have served it. The batches that it
    gives back still hold the frozen maps.
    """
    processes, checkpoints = resources.processes, resources.checkpoints
    optimiser = build_optimiser(cfg, model)
    refit = refit or Refit(None)
    late = refit.late(parts.held_out)
    batches = Batches(cfg, model, parts.fit, bank=resources.bank, late=late)
    wrapped = create_ddp_model(model, broadcast_buffers=False, device_ids=None)
    trainer = (AMPTrainer if cfg.SOLVER.AMP.ENABLED else SimpleTrainer)(wrapped, batches, optimiser)
    scheduler = build_lr_scheduler(cfg, optimiser)
    if resume_from is not None:
        batches.first = _resume(resume_from, trainer, model, scheduler)
    if batches.keeps:
        count = len(batches.schedule.truths)
        log.info(f"Keeping the backbone's maps for {batches.room} of {count} images.")
    batches.extract()

    trainer.register_hooks(
        [refit, _Seeds(cfg.SEED), hooks.IterationTimer(), hooks.LRScheduler(scheduler=scheduler)]
    )
    keeper = checkpoints.keeper(resources.identity)
    watch = partial(_watch, cfg, model, parts.held_out, refit, resources)
    try:
        with _detectron2_log(checkpoints, processes.main), stopping_cleanly() as stop:
            save = partial(_save, model, refit, keeper, cfg.SOLVER.CHECKPOINT_PERIOD, stop)
            trainer.register_hooks([hooks.CallbackHook(after_step=x) for x in (save, watch)])
            if processes.main:
                writers = _writers(checkpoints.folder(runs.D2_EVENTS), cfg.SOLVER.MAX_ITER)
                trainer.register_hooks([_Bar(), hooks.PeriodicWriter(writers)])
            trainer.train(batches.first, cfg.SOLVER.MAX_ITER)
    except FloatingPointError:
        raise InputError(
            f"The loss became NaN or infinite at iteration {trainer.iter + 1}. Lower "
            f"SOLVER.BASE_LR (now {cfg.SOLVER.BASE_LR}), or raise SOLVER.WARMUP_ITERS. "
            "Then --resume goes on from the last good checkpoint, if there is one."
        ) from None
    processes.broadcast(model.detectors.buffers())  # each has its own batch norms' statistics
    return batches


@contextmanager
def _detectron2_log(checkpoints: Checkpoints, is_main: bool) -> Iterator[None]:
    """To the run's log, and not the console."""
    logger = logging.getLogger("detectron2")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.setLevel(logging.INFO if is_main else logging.CRITICAL)
        logger.propagate = False
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage is deprecated")
        if is_main:
            stack.enter_context(checkpoints.logging(logger))
        yield


def _resume(path: Path, trainer: SimpleTrainer, model: QDRCNN, scheduler: LRMultiplier) -> int:
    """With the learning rate and the schedule that the config now gives."""
    checkpoint = read_checkpoint(path)
    load_weights(model, checkpoint["model"], path)
    state = {**checkpoint["trainer"], "hooks": {}}
    state["optimizer"]["param_groups"] = trainer.optimizer.state_dict()["param_groups"]
    if isinstance(trainer, AMPTrainer):
        state.setdefault("grad_scaler", trainer.grad_scaler.state_dict())
    trainer.load_state_dict(state)
    scheduler.last_epoch = checkpoint["iteration"] + 1
    for group, lr in zip(trainer.optimizer.param_groups, scheduler.get_lr(), strict=True):
        group["lr"] = lr
    return scheduler.last_epoch


def _save(
    model: QDRCNN, refit: Refit, keeper: Keeper, period: int, stop: Stop, trainer: SimpleTrainer
) -> None:
    """In every process, so that all stop at the same step. The first writes."""
    processes = Processes.current(model.device)
    keeper.accept()
    final = trainer.iter + 1 == trainer.max_iter
    stopping = stop.poll(processes)
    if final and not all(weight.isfinite().all() for weight in model.parameters()):
        raise FloatingPointError
    if processes.main and (final or stopping or (trainer.iter + 1) % period == 0):
        state = {"model": model.state_dict(), "trainer": trainer.state_dict(), **refit.stored()}
        keeper.save(f"model_{trainer.iter:07d}.pth", {**state, "iteration": trainer.iter})
    if final:
        keeper.accept()


def _watch(
    cfg: CfgNode,
    model: QDRCNN,
    held_out: Sequence[GroundTruth],
    refit: Refit,
    resources: Resources[Detected],
    trainer: SimpleTrainer,
) -> None:
    """On the held-out images, while they are that, and never the reported ones."""
    done = trainer.iter + 1
    if not held_out or cfg.TEST.EVAL_PERIOD <= 0 or done % cfg.TEST.EVAL_PERIOD:
        return
    if refit.fit is not None:
        return
    with doing(model.refiner, "nothing"):
        found = detect_all(model, cfg, held_out, resources, each=False)
    if resources.processes.main:
        fused = [own.fused for own in found]
        ranking = Ranking(fused, held_out, len(cfg.QD4V.DATA.CLASSES), cfg.QD4V.DATA.RULE)
        scores = dict(zip(SCORES, ranking.means().tolist(), strict=True))
        for name, score in scores.items():
            trainer.storage.put_scalar(f"held_out/{name}", score, smoothing_hint=False)
        log.info(f"Iteration {done}: held-out AP {scores['AP']:.1f}, AP50 {scores['AP50']:.1f}.")


def _writers(folder: Folder, iterations: int) -> list[EventWriter]:
    folder.claim(runs.METRICS)
    writers = [CommonMetricPrinter(iterations), JSONWriter(str(folder.path / runs.METRICS))]
    if importlib.util.find_spec("tensorboard"):
        with folder.claiming_new():
            board = TensorboardXWriter(str(folder.path))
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
