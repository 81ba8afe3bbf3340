"""The one way to own a work directory. The last finished run outlives a failed replacement."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from qd4v_core.errors import InputError
from qd4v_core.progress import log, said_so_far
from qd4v_core.storage import unrecorded_runs
from qd4v_core.storage.ownership import (
    GROWING,
    Folder,
    Record,
    checksum_of,
    in_the_way,
    keep_beside,
    open_record,
    recording,
)
from qd4v_core.storage.ownership import make_folder as make_folder
from qd4v_core.storage.ownership import write_bytes as write_bytes
from qd4v_core.storage.ownership import write_text as write_text
from qd4v_core.storage.run_log import logging_to

if TYPE_CHECKING:
    from qd4v_core.parallel.processes import Processes

RUN_FORMAT = 1
Inputs = Sequence[Path | str]  # files, or runs whose weights are read

ENSEMBLE = "ensemble.safetensors"
MODEL = "model.safetensors"
D2_MODEL = "model_final.pth"
D2_EVENTS = "detectron2"
METRICS = "metrics.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
FOLDS = "folds"
EVALUATIONS = "evaluations"
INVARIANCE = "invariance.json"
SUBSETS = "subsets.json"
RESAMPLED = "resampled.json"
SPLITS = "splits.json"
RADAR = "invariance.png"
STEPS = "steps.jsonl"
TENSORBOARD = "tensorboard"
LOG = "log.txt"
REPLACED = "replaced"

MARKER = ".qd4v-run"
RECORD = ".qd4v-files"
_LOCK = ".lock"
_FINISHED, _WAITING = "finished", "waiting"

_STATES = (f"{CHECKPOINTS}/state.safetensors", f"{CHECKPOINTS}/untried.safetensors")
_LAST = f"{CHECKPOINTS}/last_checkpoint"
_SEGMENTER = (MODEL, RESAMPLED, SUBSETS, "config.py")
PRUNE_A_DETECTOR = "prune a detector"  # whose run is of the kind that its first word says
# The names that each command needs. Others, such as those of numbered checkpoints, vary.
_NAMES = {
    kind: (LOG, METRICS, REPORT, SPLITS, *own)
    for kind, own in {
        "pretrain": (ENSEMBLE, INVARIANCE, RADAR, STEPS, "config.yaml", *_STATES),
        "invariance": (INVARIANCE, RADAR, "config.yaml"),
        "train-seg": (*_SEGMENTER, _LAST),
        "prune": _SEGMENTER,
        PRUNE_A_DETECTOR: (MODEL, D2_MODEL, RESAMPLED, "config.yaml"),
        "distill": (*_SEGMENTER, _LAST),
        "train-det": (MODEL, D2_MODEL, RESAMPLED, "config.yaml", _LAST, f"{D2_EVENTS}/{METRICS}"),
        "linear-eval": (MODEL, RESAMPLED, "config.yaml", *_STATES),
        "few-shot": (RESAMPLED, "config.yaml"),
    }.items()
}
_RESULTS = (
    *(ENSEMBLE, MODEL, D2_MODEL, CHECKPOINTS, FOLDS),
    *(METRICS, REPORT, EVALUATIONS, INVARIANCE, RADAR, SUBSETS, RESAMPLED),
)
_LOGS = (LOG, STEPS, TENSORBOARD, "mmengine", D2_EVENTS)
_ALL = (*_RESULTS, *_LOGS, SPLITS, "config.yaml", "config.py")


def _names_of(kind: str) -> Sequence[str]:
    return _NAMES.get(kind, (LOG, METRICS, REPORT, SPLITS, MODEL, RESAMPLED, "config.yaml"))


def model_file(run: Path) -> Path:
    if not (run / MODEL).is_file():
        cause = f"holds no {MODEL}" if run.is_dir() else "is not a folder"
        raise InputError(
            f"{run} {cause}. Pass the --work-dir of a finished `qd4v train-seg`, `train-det` "
            "or `linear-eval`."
        )
    return run / MODEL


def record_of(folder: Path) -> Record:
    """What the run there wrote. For a run that kept no record, what its command must have."""
    record = Record(folder / RECORD, _ALL)
    if record.path.is_file():
        return record.read()
    kind = None
    with suppress(InputError):
        kind = _kind_of(folder)
    names = _NAMES.get(str(kind)) or unrecorded_runs.likely_names(folder, _NAMES)
    names = [name for name in names if name != SPLITS]  # which that release did not write
    record.files = {name: {GROWING} for name in unrecorded_runs.files_of(folder, names)}
    # That release left the replaced run in place until the report was written.
    if (REPORT if (folder / REPLACED / MARKER).exists() else METRICS) in record.files:
        record.states.add(_FINISHED)
    return record


def _stored(record: Record) -> Record:
    """Give a run that has no record one, from which later edits can be told."""
    if not record.path.is_file():
        for name in record.files:
            if _top(name) not in _LOGS:
                record.files[name] = {checksum_of(record.folder / name)}
        record.save()
    return record


def _top(name: str) -> str:
    return name.partition("/")[0]


def _waiting(folder: Path) -> Record | None:
    """The overwritten run in ``replaced/``, as opposed to a run that the user made there."""
    marker = folder / REPLACED / MARKER
    if not marker.is_file():
        return None
    record = record_of(marker.parent)
    if not marker.stat().st_size:  # as the first release left it
        record.states.add(_WAITING)
    return record if _WAITING in record.states else None


def _strays(folder: Path, waiting: Record | None) -> dict[str, set[str]]:
    """Files of the waiting run that a kill kept from moving, or that the user has moved back."""
    here = Record(folder / RECORD)
    for name, sums in waiting.files.items() if waiting else ():
        if not os.path.lexists(folder / REPLACED / name):
            here.files[name] = sums
    return {name: sums for name, sums in here.files.items() if here.owns(name)}


def _current(folder: Path) -> Record:
    if not (folder / MARKER).exists():
        return Record(folder / RECORD, _ALL)
    record = record_of(folder)
    for name, sums in _strays(folder, _waiting(folder)).items():
        record.files.setdefault(name, set()).update(sums)
    return record


def _results(record: Record) -> list[str]:
    names = (name for name in record.files if _top(name) in _RESULTS and "/." not in name)
    return [name for name in names if (record.folder / name).exists()]


@contextmanager
def evaluation(
    run: Path, data: Path, digest: str, split: str, own: bool, variant: str = ""
) -> Iterator[Path]:
    """Where scores go: in the run if they are its `own` again, and else under ``evaluations/``.

    `digest` is that of the images, their labels and the settings that they were read with.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        own = own and json.loads((run / METRICS).read_bytes())["split"] == split
    folder = run if own else run / EVALUATIONS / f"{data.resolve().name}-{digest[:8]}{variant}"
    if not own:
        log.info("This is not what the run reported on, so its own results are kept.")
    with recording(_stored(record_of(run))):
        make_folder(folder)
        yield folder


def remove_checkpoints(run: Path, but: Sequence[str] = ()) -> None:
    """Those that the run wrote, except for the files named in `but`."""
    record = open_record()
    if record is None or record.folder.resolve() != run.resolve():  # a fold trains elsewhere
        record = _stored(record_of(run))
    record.read()  # another process may have done the training
    names = [x for x in record.files if _top(x) == CHECKPOINTS and Path(x).name not in but]
    # The pointer goes first, so that it never names a file that is gone.
    record.remove(sorted(names, key=lambda name: name != _LAST))
    record.remove_empty_folders(_LAST)


def require_not_in_a_run(path: Path) -> None:
    """For a file that the user names and lets a command replace."""
    path = path.parent.resolve() / path.name
    for run in (folder for folder in path.parents if (folder / MARKER).is_file()):
        if path.exists() and path.relative_to(run).as_posix() in record_of(run).files:
            raise InputError(f"{path} is part of the run {run}. Choose another --out.")


def check_free(
    folder: Path, kind: str, *, overwrite: bool = False, resume: bool = False, inputs: Inputs = ()
) -> None:
    """Refuse a directory in which a run of the command `kind` would destroy something."""
    if (folder / _LOCK).is_file() and os.environ.get("RANK", "0") == "0":
        _lock(folder).release()
    _check_contents(folder, kind, overwrite, resume, inputs)


def _check_contents(
    folder: Path, kind: str, overwrite: bool, resume: bool, inputs: Inputs = ()
) -> None:
    if overwrite and resume:
        raise InputError("--overwrite and --resume contradict each other. Pass only one.")
    record, waiting = _current(folder), _waiting(folder)
    if resume and record.files and (found := _kind_of(folder)) != kind:
        raise InputError(f"{folder} holds a run of {found}. Choose another --work-dir.")
    for name in _names_of(kind):
        # A checkpoint that was copied in may be resumed from. Reading it checks whose it is.
        copied = resume and record.files and _top(name) == CHECKPOINTS
        if name not in record.files and not copied and (path := in_the_way(folder, name)):
            raise InputError(
                f"{path} is not part of a run, and a run would write over it. "
                "Move it, or choose another --work-dir."
            )
    results = _results(record)
    if results and not (overwrite or resume):
        unfinished = {CHECKPOINTS, FOLDS} & set(map(_top, results)) and METRICS not in results
        raise InputError(
            f"{folder} already holds a run. Choose another --work-dir, or pass "
            f"{'--resume or ' if unfinished else ''}--overwrite."
        )
    doomed = [] if resume else [folder / name for name in results]
    doomed += [folder / REPLACED / name for name in _results(waiting)] if waiting else []
    for path in (Path(given, name) for given in inputs for name in ("", ENSEMBLE, MODEL)):
        if path.resolve() in [old.resolve() for old in doomed]:
            raise InputError(
                f"{path} is an input, and belongs to the run that would be overwritten. "
                "Choose another --work-dir."
            )
    if not resume and _displaces(record, waiting):
        for name in (MARKER, *record.files):
            ours = waiting and (name == MARKER or waiting.owns(name))
            if not ours and (path := in_the_way(folder / REPLACED, name)):
                raise InputError(f"{path} is in the way of --overwrite. Move it elsewhere.")


def _kind_of(folder: Path) -> object:
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        kind, version = marker["kind"], int(marker["format"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{folder / MARKER} is damaged. Pass --overwrite.") from None
    if version > RUN_FORMAT:
        raise InputError(f"{folder} has format {version}. Upgrade qd4v.")
    return kind


def is_run_of(folder: Path, kind: str) -> bool:
    return (folder / MARKER).is_file() and _kind_of(folder) == kind


def require_same(
    run: Path,
    earlier: Mapping[str, Any],
    now: Mapping[str, Any],
    may_change: Sequence[str],
    remedy: str = "pass --overwrite",
) -> None:
    """For resuming: a run must go on as it began, but for the settings that `may_change`."""
    changes = {  # the names are stored, so some are in the first release's words
        name: f"{name.replace('picture', 'image')} was {earlier[name]!r} and is now {now[name]!r}"
        for name in now
        if name in earlier and earlier[name] != now[name]
    }
    if barred := [text for name, text in changes.items() if not name.startswith(tuple(may_change))]:
        raise InputError(
            f"{run} cannot be resumed: {'; '.join(barred)}. Repeat the command as it was, "
            f"or {remedy} to start again."
        )
    for text in changes.values():
        log.warning(f"Resuming although {text}.")


@contextmanager
def own_run(
    folder: Path, kind: str, *, overwrite: bool = False, resume: bool = False
) -> Iterator[Path]:
    """Lock a work directory and log to it. Enter only once every input has been checked.

    An overwritten run waits in ``replaced/`` until the new one has finished.
    """
    make_folder(folder)
    lock = _lock(folder)
    try:
        _check_contents(folder, kind, overwrite, resume)
        record = _current(folder) if resume else _set_aside(folder, kind)
        _stored(record).save()
        write_text(
            folder / MARKER, json.dumps({"format": RUN_FORMAT, "kind": kind.split()[0]}) + "\n"
        )
        with recording(record), logging_to(folder / LOG, log) as handler:
            for said in said_so_far():
                handler.handle(said)
            try:
                yield folder
            except KeyboardInterrupt:
                if kind not in ("invariance", "prune", PRUNE_A_DETECTOR):
                    log.info("To go on, give the command again with --resume.")
                raise
        _finish(folder, kind)
    finally:
        lock.release()


@contextmanager
def own_run_together(
    folder: Path, kind: str, processes: Processes, overwrite: bool, resume: bool
) -> Iterator[Folder]:
    """The first process owns the run. The others may only read it."""
    with ExitStack() as owned:
        with processes.together():
            if processes.main:
                owned.enter_context(own_run(folder, kind, overwrite=overwrite, resume=resume))
        yield Folder.at(folder) if processes.main else Folder(record_of(folder))


def _finish(folder: Path, kind: str) -> None:
    record = record_of(folder)
    for name in _names_of(kind):  # none of these was the user's when the run began
        if name not in record.files and "/" not in name and (folder / name).is_file():
            record.note(name, checksum_of(folder / name))
    record.add(state=_FINISHED)
    _remove_waiting(folder)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """For a command that reads a finished run and then writes in it."""
    lock = _lock(run, "Wait for it, and try again.")
    try:
        yield
    finally:
        lock.release()


def _lock(
    folder: Path, remedy: str = "Wait for it, or choose another --work-dir."
) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is working in {folder}. {remedy}") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}.") from None
    return lock


def _remove_waiting(folder: Path) -> None:
    """The marker goes last, so that what a kill leaves behind is still known to be ours."""
    if (waiting := _waiting(folder)) is None:
        return
    _stored(waiting).remove(waiting.files)
    (waiting.folder / MARKER).unlink()
    waiting.path.unlink()
    with suppress(OSError):
        waiting.folder.rmdir()


def _displaces(record: Record, waiting: Record | None) -> bool:
    """What a failed attempt left must not displace a run that got further."""

    def progress(run: Record) -> tuple[bool, bool]:
        return _FINISHED in run.states, ENSEMBLE in run.files or MODEL in run.files

    if not _results(record):
        return False
    return waiting is None or _FINISHED in record.states or progress(record) > progress(waiting)


def _set_aside(folder: Path, kind: str) -> Record:
    """Clear the way for a new run, and give its empty record. A kill at any point loses nothing."""
    record, aside, empty = _current(folder), folder / REPLACED, Record(folder / RECORD, _ALL)
    for name in _names_of(kind):
        if os.path.lexists(folder / name) and not record.owns(name):
            keep_beside(folder / name)
    if _displaces(record, _waiting(folder)):
        _remove_waiting(folder)
        make_folder(aside)
        waiting = Record(aside / RECORD, _ALL)
        waiting.files, waiting.states = _stored(record).files, {*record.states, _WAITING}
        waiting.save()
        write_bytes(aside / MARKER, (folder / MARKER).read_bytes())
        empty.save()
        record = empty
    if (waiting_now := _waiting(folder)) is not None:
        for name in _strays(folder, waiting_now):
            make_folder((aside / name).parent)
            shutil.move(folder / name, aside / name)  # checkpoints/ may be a link to another disk
        for name in waiting_now.files:
            record.remove_empty_folders(name)
    if record.files:
        _stored(record).remove(record.files)
        record.remove_empty_folders(_LAST)
    return Record(folder / RECORD, _ALL)
