"""Scores any task's stored model, on images that it has not learnt from."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qd4v_core import runs
from qd4v_core.data.decoding.bands import for_eight_bits, renumbered
from qd4v_core.data.decoding.run_range import deep_among
from qd4v_core.data.decoding.survey import check_images
from qd4v_core.data.fingerprints import with_settings
from qd4v_core.data.learnt import NothingUnseenError
from qd4v_core.data.roles import Scored
from qd4v_core.errors import InputError, ProblemsError, all_at_once, apart
from qd4v_core.models.bank import Bank
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.scoring import Reported, write_results
from qd4v_core.pipeline.storing import data_of, load_model
from qd4v_core.pipeline.task import AnyTask, Examined, HasRecord, Options, Resources
from qd4v_core.progress import log
from qd4v_core.reporting.verdicts import OUT_OF_FOLD
from qd4v_core.storage import work_dirs
from qd4v_core.storage.checkpoints import Checkpoints
from qd4v_core.storage.ownership import Folder
from qd4v_core.storage.upgrades import upgraded_results


@dataclass(frozen=True)
class Unseen:
    """The images that a stored model is to be scored on, with it and the data as `examined`."""

    examined: Examined[Any, Any]
    chosen: Scored[Any]


def evaluate(
    task: AnyTask, run: Path, data: Path | None, flags: Options, device: torch.device
) -> dict[str, Any]:
    """Scores on other data or settings than the run's own go under ``evaluations/``."""
    # From before the model is read, or its scores could be written into the run that replaced it.
    with work_dirs.locked(run):
        model = load_model(task, run)
        try:
            unseen = choose_unseen(task, model, run, data, flags)
        except NothingUnseenError as error:
            if error.own_data and not flags and (metrics := _scores_of_its_folds(run)):
                return metrics
            raise
        examined, chosen = unseen.examined, unseen.chosen
        own = chosen.own and not (examined.differences or examined.variant)
        digest = with_settings(chosen.fingerprint, examined.differences)
        place = Path(data or examined.data.name)
        folder = work_dirs.scores_folder(run, place, digest, chosen.split, own, examined.variant)
        return score(task, unseen, device, folder)


def choose_unseen(
    task: AnyTask,
    model: HasRecord,
    run: Path,
    folder: Path | None,
    flags: Options,
    needed: bool = True,
) -> Unseen:
    """Checks them too. Unless they are `needed`, there may be none."""
    about = task.describe(model)
    with all_at_once():
        model, data = task.reopen(model, data_of(run, folder), flags)
        if not data.splits:
            raise InputError(f"{data.splitter.root} has no labelled images. Pass another --data.")
        with apart() as problems:
            splits = data.read(data.splitter.candidates(data.splits, run))
        if problems:  # they have been passed on, and there may be no image left to choose
            raise ProblemsError([])
        try:
            chosen = data.splitter.to_score(splits, data.fingerprint, model.record, run)
        except NothingUnseenError:
            if needed:
                raise
            return Unseen(Examined(model, data), Scored([], "", "", False))
        if model.record.get("eight_bits") and not chosen.own:
            deep = deep_among(filter(None, data.splitter.files(chosen.items).values()))
            check_images(deep, for_eight_bits(renumbered(about.bands, flags.get("bands"))))
        examined = task.examine(model, data, chosen)
    if examined.items is not None:
        chosen = replace(chosen, items=list(examined.items))
    as_trained = chosen.own and not (examined.differences or examined.variant)
    if as_trained and about.data is not None and folder is not None:  # its data has been moved
        named = replace(examined.data, name=about.data_name or about.data.name)
        examined = replace(examined, data=named)
    return Unseen(examined, chosen)


def score(task: AnyTask, unseen: Unseen, device: torch.device, folder: Folder) -> dict[str, Any]:
    model, data, chosen = unseen.examined.model, unseen.examined.data, unseen.chosen
    with Checkpoints.temporary() as checkpoints:
        resources = Resources[Any](Processes(device), Bank(), checkpoints)
        outputs = task.predict(model, data, chosen.items, resources) if chosen.items else []
        reported = Reported(data, chosen.items, chosen.split, outputs)
        return write_results(task, model, reported, resources, folder)


def _scores_of_its_folds(run: Path) -> dict[str, Any] | None:
    """The run's ``metrics.json``, if its folds gave that: a fit on all images has no other."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        metrics = json.loads((run / runs.METRICS).read_bytes())
        if metrics["split"] == OUT_OF_FOLD:
            log.warning(
                f"{run} was fitted on all these images after its folds, so nothing is scored "
                f"again. When it was trained, it scored {metrics['fused']:.1f} {metrics['metric']} "
                "out of fold. To score it anew, pass other labelled images as --data."
            )
            return upgraded_results(metrics)
    return None
