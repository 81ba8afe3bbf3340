"""A model that was fitted with no run, and may be saved as one."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qd4v_core import runs
from qd4v_core.data.placement import require_apart
from qd4v_core.errors import InputError
from qd4v_core.models.bank import Bank
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.scoring import write_results
from qd4v_core.pipeline.storing import save_model, write_files
from qd4v_core.pipeline.task import AnyTask, Resources
from qd4v_core.pipeline.training import Prepared, fit, predict_reported, prepare
from qd4v_core.prediction.model import Model, R
from qd4v_core.progress import log
from qd4v_core.storage import work_dirs
from qd4v_core.storage.checkpoints import Checkpoints
from qd4v_core.storage.ownership import Folder, Record


@dataclass(frozen=True)
class Unsaved:
    """`scratch` has the data under ``labelled/`` and the report, as a run would. It is removed
    when nothing refers to it.
    """

    task: AnyTask
    fitted: Prepared
    metrics: dict[str, Any]
    scratch: tempfile.TemporaryDirectory[str]


class FittedModel(Model[R]):
    """A `Model` that has its `metrics`, which are what ``metrics.json`` would hold."""

    def __init__(self, unsaved: Unsaved, device: torch.device) -> None:
        model = unsaved.fitted.model
        super().__init__(
            unsaved.task.predictor(model, device, {}), None, model.record["eight_bits"]
        )
        self._unsaved = unsaved

    @property
    def metrics(self) -> dict[str, Any]:
        return self._unsaved.metrics

    def save(self, work_dir: str | Path, *, overwrite: bool = False) -> Path:
        """As a run, with a copy of its images and labels."""
        save(self._unsaved, Path(work_dir), overwrite)
        return Path(work_dir)


def fit_without_run(
    task: AnyTask, settings: object, scratch: tempfile.TemporaryDirectory[str], device: torch.device
) -> Unsaved:
    """The `settings` name the data in ``labelled/`` of `scratch`."""
    processes = Processes(device)
    results = Folder(Record(Path(scratch.name, runs.RECORD)))
    prepared = prepare(task, settings, processes)
    data, parts = prepared.data, prepared.parts
    identity = task.identify(prepared.model, data, parts)
    task.announce(prepared.model, data, parts, processes)
    with Checkpoints.temporary() as checkpoints:
        model, resources = fit(task, prepared, Resources(processes, Bank(), checkpoints, identity))
        fitted = replace(prepared, model=model)
        reported = predict_reported(task, fitted, resources)
        metrics = write_results(task, model, reported, resources, results)
    return Unsaved(task, fitted, metrics, scratch)


def save(unsaved: Unsaved, work_dir: Path, overwrite: bool) -> None:
    task, fitted, top = unsaved.task, unsaved.fitted, Path(unsaved.scratch.name)
    work_dirs.check_free(work_dir, task.command, overwrite=overwrite)
    require_apart(work_dir, [])
    _require_no_other_labels(work_dir)
    with work_dirs.own_run(work_dir, task.command, overwrite=overwrite) as run:
        log.info(f"Saving a {task.kind} that was fitted from Python, with its data, in {work_dir}.")
        for path in sorted(top.rglob("*")):
            if path.is_file() and path.name != runs.RECORD:
                run.write(path.relative_to(top).as_posix(), path.read_bytes())
        root = work_dir / runs.LABELLED
        splits = fitted.data.splitter.record(fitted.parts, fitted.data.unlabelled())
        run.write(runs.SPLITS, splits.under(root).as_json())
        model, _ = task.reopen(fitted.model, root, {})
        write_files(run, task.config_files(model))
        save_model(task, model, run)


def _require_no_other_labels(work_dir: Path) -> None:
    record = runs.record_of(work_dir)
    for path in (work_dir / runs.LABELLED).rglob("*"):
        if path.is_file() and not record.owns(path.relative_to(work_dir).as_posix()):
            raise InputError(
                f"{path} was not saved with a model, or has been changed since, and would be "
                "taken for this model's data. Move it, or save to another folder."
            )
