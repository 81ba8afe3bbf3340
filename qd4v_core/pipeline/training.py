"""Trains any task: check everything, take the run, fit, save, score and report."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.data.decoding.run_range import deep_among, settings_of
from qd4v_core.data.parts import Parts, last_split
from qd4v_core.data.placement import require_apart
from qd4v_core.data.split_records import began_with, read_splits
from qd4v_core.errors import InputError, all_at_once
from qd4v_core.models.bank import Bank
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.folds import out_of_fold, with_usual_folds
from qd4v_core.pipeline.scoring import Reported, describe_folds, write_results
from qd4v_core.pipeline.storing import read_stored, save_model, write_files
from qd4v_core.pipeline.task import AnyTask, HasRecord, Labelled, Resources, Resumed
from qd4v_core.progress import log
from qd4v_core.storage import work_dirs
from qd4v_core.storage.checkpoints import Checkpoints
from qd4v_core.storage.ownership import Folder


@dataclass(frozen=True)
class Prepared:
    """Data that has been checked and divided, and a model that is ready to be fitted on it."""

    data: Labelled[Any]
    parts: Parts[Any]
    model: HasRecord


def prepare(
    task: AnyTask,
    settings: object,
    processes: Processes,
    resumed: Resumed | None = None,
    divide: Callable[[Labelled[Any]], Parts[Any]] = methodcaller("divide"),
) -> Prepared:
    """Writes nothing. Every mistake in the data or the settings is found here."""
    with processes.together(), all_at_once():
        data = with_usual_folds(task.open(settings, resumed), resumed)
        parts = divide(data)
        data = task.check(settings, data, parts, processes)
    with processes.together():
        return Prepared(data, parts, task.build(settings, data, parts, processes))


def train(
    task: AnyTask,
    settings: object,
    work_dir: Path,
    processes: Processes,
    *,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Gives the contents of ``metrics.json``. Of several processes, the first owns the run, and
    the others give an empty result.
    """
    with processes.together():
        resumed = check_work_dir(task, settings, work_dir, overwrite=overwrite, resume=resume)
    prepared = prepare(task, settings, processes, resumed)
    data, parts, model = prepared.data, prepared.parts, prepared.model
    with processes.together():
        identity = task.identify(model, data, parts)
        if resumed is not None:
            model = _resume(task, prepared, identity, resumed)

    owning = work_dirs.own_run_together(work_dir, task.command, processes, overwrite, resume)
    with owning as run:
        with processes.together():
            if processes.main:
                run.write(runs.SPLITS, data.splitter.record(parts, data.unlabelled()).as_json())
                write_files(run, task.config_files(model))
        task.announce(model, data, parts, processes)
        resources = Resources[Any](processes, Bank(), Checkpoints(run), identity)
        if model.record:
            log.info("This run is fitted already, so it is only scored.")
        else:
            model, resources = fit(task, replace(prepared, model=model), resources)
            with processes.together():
                if processes.main:
                    save_model(task, model, run)
        reported = predict_reported(task, replace(prepared, model=model), resources)
        if not processes.main:
            return {}
        metrics = write_results(task, model, reported, resources, run)
        if not task.keeps_checkpoints:
            resources.checkpoints.remove()
        return metrics


def check_work_dir(
    task: AnyTask, settings: object, work_dir: Path, *, overwrite: bool, resume: bool
) -> Resumed | None:
    """Refuses one in which the run would destroy something. Gives what is there to `resume`."""
    inputs = task.inputs(settings)
    work_dirs.check_free(
        work_dir, task.command, overwrite=overwrite, resume=resume, inputs=inputs.weights
    )
    require_apart(work_dir, inputs.data, resume)
    saved_data = (work_dir / runs.LABELLED).resolve()
    reads_it = any(Path(path).resolve().is_relative_to(saved_data) for path in inputs.data if path)
    if reads_it and overwrite and (work_dir / runs.MARKER).is_file():
        raise InputError(
            f"{work_dir / runs.LABELLED} is an input, and belongs to the run that would be "
            "overwritten. Choose another --work-dir."
        )
    return read_resumed(task, work_dir) if resume else None


def fit(
    task: AnyTask, prepared: Prepared, resources: Resources[Any]
) -> tuple[HasRecord, Resources[Any]]:
    """Fits any folds, and then the model that is kept. The resources gain the folds' outputs."""
    data, parts = prepared.data, prepared.parts
    outputs = out_of_fold(task, prepared.model, data, parts.folds, resources, task.predict)
    resources = replace(resources, out_of_fold=outputs)
    model = task.fit(prepared.model, data, replace(parts, report=[]), resources)
    known_by = parts.report or data.splits[last_split(data.splits)]
    files = data.splitter.files([*parts.fit, *parts.held_out]).values()
    model.record.update(
        eight_bits=not deep_among(filter(None, files)),
        images={"fit": len(parts.fit), "held_out": len(parts.held_out)},
        twins_left_out=len(parts.left_out),
        report_fingerprint=data.fingerprint(known_by),
        identity=dict(resources.identity),
    )
    if outputs:
        model.record["cross_validation"] = describe_folds(task, model, data, parts, outputs)
        model.record["folds"] = 0 if parts.report else len(parts.folds)
    return model, resources


def predict_reported(task: AnyTask, fitted: Prepared, resources: Resources[Any]) -> Reported:
    """The reported images, or else those of the folds. There may be neither."""
    data, parts = fitted.data, fitted.parts
    if not parts.report:
        return Reported(data, parts.out_of_fold, parts.report_split, resources.out_of_fold)
    outputs = task.predict(fitted.model, data, parts.report, resources)
    return Reported(data, parts.report, parts.report_split, outputs)


def read_resumed(task: AnyTask, run: Path) -> Resumed:
    recorded = read_splits(run)
    is_finished = (run / runs.MODEL).is_file()
    return Resumed(
        split_by=began_with(run),
        folds=None if recorded is None else len(recorded.folds),
        settings=settings_of(run),
        checkpoints=Checkpoints(Folder(runs.record_of(run))),
        finished=read_stored(task, run / runs.MODEL) if is_finished else None,
    )


def _resume(
    task: AnyTask, prepared: Prepared, identity: dict[str, Any], resumed: Resumed
) -> HasRecord:
    if resumed.finished is not None and not resumed.checkpoints.exist():
        earlier = resumed.finished.header["record"].get("identity", {})
        resumed.require_same(earlier, json.loads(json.dumps(identity)), task.may_change)
    parts = prepared.parts
    record = resumed.finished.header["record"] if resumed.finished else {}
    if bool(parts.folds) != ("cross_validation" in record) or (parts.folds and not parts.report):
        # Its report needs the folds' models, which are not stored with it.
        resumed = replace(resumed, finished=None)
    return task.resume(prepared.model, identity, resumed)
