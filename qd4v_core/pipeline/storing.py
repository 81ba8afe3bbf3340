"""Writes any task's model into a run, and reads it back."""

from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.pipeline.task import AnyTask, Files, HasRecord, Stored
from qd4v_core.storage.ownership import Folder
from qd4v_core.storage.tensor_files import encode_tensors, read_tensors, rebuilding


def write_files(folder: Folder, files: Files) -> None:
    for name, content in files.items():
        folder.write(name, content)


def save_model(task: AnyTask, model: HasRecord, run: Folder) -> None:
    stored = task.store(model)
    header = {**stored.header, "record": model.record}
    run.write(runs.MODEL, encode_tensors(task.kind, stored.tensors, header))
    write_files(run, stored.files)


def read_stored(task: AnyTask, path: Path) -> Stored:
    return Stored(*read_tensors(path, task.kind))


def load_model(task: AnyTask, run: Path) -> Any:
    """Reads one file: no network, no pickle, and not the run's config."""
    path = runs.model_file(run)
    stored = read_stored(task, path)
    with rebuilding(path, task.kind):
        return task.restore(stored, path)


def data_of(run: Path, given: Path | None) -> Path | None:
    """Unless data is `given`, a run that holds its own reads that, wherever it has been moved."""
    if given is None and runs.LABELLED in map(runs.top_of, runs.record_of(run).files):
        return run / runs.LABELLED
    return given
