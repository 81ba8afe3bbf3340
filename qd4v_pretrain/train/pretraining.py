"""``qd4v pretrain``: check everything, train, save, measure and report."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from qd4v_core import runs
from qd4v_core.data.selection import FindDivisions
from qd4v_core.data.split_records import runs_among
from qd4v_core.models.loading import absolute_backbone, encode_ensemble, load_ensemble
from qd4v_core.parallel.processes import Processes, join_processes
from qd4v_core.progress import in_full, log
from qd4v_core.stopping import stopping_cleanly
from qd4v_core.storage.checkpoints import STATE, Checkpoints, Keeper
from qd4v_core.storage.ownership import Folder
from qd4v_core.storage.upgrades import upgraded_recipe
from qd4v_core.storage.work_dirs import own_run_together
from qd4v_pretrain.measure.invariance import Survey, describe
from qd4v_pretrain.train import resuming
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.members import statistics
from qd4v_pretrain.train.preparation import PretrainingSetup, prepare
from qd4v_pretrain.train.recipe import Recipe
from qd4v_pretrain.train.step_log import read_steps, step_log

_PATHS = ("data", "backbone", "class_list")


def pretrain_ensemble(
    recipe: Recipe,
    work_dir: Path,
    *,
    device: str,
    overwrite: bool,
    resume: bool,
    find_divisions: FindDivisions | None = None,
) -> dict[str, Any]:
    """Under torchrun, the first process owns the run, and the others give an empty result.

    `find_divisions` tells how the other commands divide the data, whose reported images are not
    trained on.
    """
    # The run outlives the processes, whose end puts back the log's level as they found it.
    with in_full(), ExitStack() as owned:
        with join_processes(device) as processes:
            with processes.together():
                setup = prepare(
                    recipe,
                    work_dir,
                    processes,
                    overwrite=overwrite,
                    resume=resume,
                    find_divisions=find_divisions,
                )
            with processes.together():
                trainer = _trainer(setup, work_dir, processes, resume)
            run = owned.enter_context(
                own_run_together(work_dir, "pretrain", processes, overwrite, resume)
            )
            if not processes.main:
                with stopping_cleanly() as stop:
                    for _ in trainer.run() if trainer else ():
                        stop.poll(processes)
                return {}
            if trainer is not None:
                _train(trainer, setup, run)
        del trainer  # and with it the kept batches
        return _finish(setup, processes.device, run)


def _trainer(
    setup: PretrainingSetup, work_dir: Path, processes: Processes, resume: bool
) -> Trainer | None:
    """None if all that is left to resume is the report."""
    if resume and (work_dir / runs.ENSEMBLE).exists():
        earlier = upgraded_recipe(load_ensemble(work_dir).spec.recipe)
        runs.require_same(work_dir, earlier, setup.identity, resuming.MAY_CHANGE)
        log.info(f"{work_dir} has finished training already.")
        return None
    images = setup.folder.train
    trainer = Trainer(setup.ensemble, images, setup.recipe, processes, setup.momentum_encoder)
    if resume and (work_dir / STATE).exists():
        resuming.load_state(trainer, setup.identity, work_dir)
    return trainer


def _train(trainer: Trainer, setup: PretrainingSetup, run: Folder) -> None:
    recipe, ensemble = setup.recipe, setup.ensemble
    settings = asdict(recipe)
    for name in _PATHS:
        if settings[name] and Path(settings[name]).exists():
            settings[name] = absolute_backbone(settings[name])
    run.write("config.yaml", yaml.safe_dump(settings, sort_keys=False))
    _announce(trainer)

    keeper = Keeper(run, setup.identity)
    with step_log(run, trainer.step, trainer.steps) as write, stopping_cleanly() as stop:
        for record in trainer.run():
            write(record)
            keeper.accept()
            if stop.poll(trainer.processes) or keeper.is_due(recipe.save_seconds):
                resuming.save_state(trainer, keeper)
        # A checkpoint gets passed around, so it carries no path of this machine.
        stored = {name: value for name, value in settings.items() if name not in _PATHS}
        ensemble.spec = replace(ensemble.spec, recipe=stored)
        run.write(runs.ENSEMBLE, encode_ensemble(ensemble))


def _announce(trainer: Trainer) -> None:
    recipe, batches, processes = trainer.recipe, trainer.batches, trainer.processes
    order = batches.order
    norms = ""
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in trainer.members.modules()):
        moving = statistics(trainer.members)
        norms = f" Batch-norm statistics {'follow the batches' if moving else 'are frozen'}."
    log.info(
        f"Training {recipe.members} members of {trainer.ensemble.spec.origin} from stage "
        f"{recipe.branch_stage}, on {processes} in {str(batches.dtype).removeprefix('torch.')}: "
        f"{recipe.objective} objective, {order.images} images, {order.steps} steps of "
        f"{recipe.batch_size} at {recipe.size} px.{norms}"
    )
    if order.distinct < order.steps:
        log.info(f"Keeping the trunk's outputs for {batches.room()} of {order.distinct} batches.")
    if trainer.step:
        log.info(f"Resuming after step {trainer.step}.")


def _finish(setup: PretrainingSetup, device: torch.device, run: Folder) -> dict[str, Any]:
    recipe, ensemble = setup.recipe, load_ensemble(run.path)
    Checkpoints(run).remove()
    survey = Survey(recipe.report_images, seed=recipe.seed)
    steps = read_steps(run.path)
    earlier = runs_among([str(recipe.backbone)])
    metrics = describe(ensemble, setup.folder, survey, device, run, "pretraining", steps, earlier)
    log.info(f"Ensemble: {run.path / runs.ENSEMBLE}")
    return metrics
