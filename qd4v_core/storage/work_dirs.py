"""The one way to own a work directory. The last finished run outlives a failed replacement."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log, said_so_far
from qd4v_core.runs import CHECKPOINTS, ENSEMBLE, FINISHED, MARKER, METRICS, MODEL, REPLACED
from qd4v_core.storage.ownership import (
    Folder,
    Record,
    checksum_of,
    in_the_way,
    keep_beside,
    lock,
    make_folder,
    write_bytes,
    write_text,
)
from qd4v_core.storage.run_log import logging_to

Inputs = Sequence[Path | str]  # files, or runs whose weights are read

_LOCK = ".lock"
_CHOOSE_ANOTHER = "Wait for it, or choose another --work-dir."
_WAITING = "waiting"


def check_free(
    folder: Path, kind: str, *, overwrite: bool = False, resume: bool = False, inputs: Inputs = ()
) -> None:
    """Refuse a directory in which a run of the command `kind` would destroy something."""
    may_be_taken = (folder / _LOCK).is_file() and os.environ.get("RANK", "0") == "0"
    with locked(folder, _CHOOSE_ANOTHER) if may_be_taken else nullcontext():
        _check_contents(folder, kind, overwrite, resume, inputs)


@contextmanager
def own_run(
    folder: Path, kind: str, *, overwrite: bool = False, resume: bool = False
) -> Iterator[Folder]:
    """Lock a work directory and log to it. Enter only once every input has been checked.

    An overwritten run waits in ``replaced/`` until the new one has finished.
    """
    make_folder(folder)
    with locked(folder, _CHOOSE_ANOTHER):
        _check_contents(folder, kind, overwrite, resume)
        record = _current(folder) if resume else _set_aside(folder, kind)
        _stored(record).save()
        write_text(
            folder / MARKER, json.dumps({"format": runs.RUN_FORMAT, "kind": kind.split()[0]}) + "\n"
        )
        run = Folder(record)
        with logging_to(run, log) as handler:
            for said in said_so_far():
                handler.handle(said)
            try:
                yield run
            except KeyboardInterrupt:
                if kind not in ("invariance", "prune", runs.PRUNE_A_DETECTOR):
                    log.info("To go on, give the command again with --resume.")
                raise
        record.add(state=FINISHED)
        _remove_waiting(folder)


@contextmanager
def own_run_together(
    folder: Path, kind: str, processes: Processes, overwrite: bool, resume: bool
) -> Iterator[Folder]:
    """The first process owns the run. The others may only read it."""
    with ExitStack() as owned:
        with processes.together():
            if processes.main:
                run = owned.enter_context(own_run(folder, kind, overwrite=overwrite, resume=resume))
        yield run if processes.main else Folder(runs.record_of(folder))


def locked(
    run: Path, remedy: str = "Wait for it, and try again."
) -> AbstractContextManager[object]:
    return lock(run / _LOCK, f"Another run is working in {run}. {remedy}")


def scores_folder(
    run: Path, data: Path, digest: str, split: str, own: bool, variant: str
) -> Folder:
    """Where scores go: in the run if they are its `own` again, and else under ``evaluations/``.

    `digest` is that of the images, their labels and the settings that they were read with.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        own = own and json.loads((run / METRICS).read_bytes())["split"] == split
    record = _stored(runs.record_of(run))
    if own:
        return Folder(record)
    log.info("This is not what the run reported on, so its own results are kept.")
    return Folder(record, f"{runs.EVALUATIONS}/{data.resolve().name}-{digest[:8]}{variant}")


def _check_contents(
    folder: Path, kind: str, overwrite: bool, resume: bool, inputs: Inputs = ()
) -> None:
    if overwrite and resume:
        raise InputError("--overwrite and --resume contradict each other. Pass only one.")
    record, waiting = _current(folder), _waiting(folder)
    if resume and record.files and (found := runs.command_of(folder)) != kind:
        raise InputError(f"{folder} holds a run of {found}. Choose another --work-dir.")
    for name in runs.names_of(kind):
        # A checkpoint that was copied in may be resumed from. Reading it checks whose it is.
        copied = resume and record.files and runs.top_of(name) == CHECKPOINTS
        if name not in record.files and not copied and (path := in_the_way(folder, name)):
            raise InputError(
                f"{path} is not part of a run, and a run would write over it. "
                "Move it, or choose another --work-dir."
            )
    results = _results(record)
    if results and not (overwrite or resume):
        has_state = any(runs.top_of(name) in (CHECKPOINTS, runs.FOLDS) for name in results)
        raise InputError(
            f"{folder} already holds a run. Choose another --work-dir, or pass "
            f"{'--resume or ' if has_state and METRICS not in results else ''}--overwrite."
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


def _stored(record: Record) -> Record:
    """Give a run that has no record one, from which later edits can be told."""
    if not record.path.is_file():
        for name in record.files:
            if runs.top_of(name) not in runs.LOGS:
                record.files[name] = {checksum_of(record.folder / name)}
        record.save()
    return record


def _waiting(folder: Path) -> Record | None:
    """The overwritten run in ``replaced/``, as opposed to a run that the user made there."""
    marker = folder / REPLACED / MARKER
    if not marker.is_file():
        return None
    record = runs.record_of(marker.parent)
    if not marker.stat().st_size:  # as the first release left it
        record.states.add(_WAITING)
    return record if _WAITING in record.states else None


def _strays(folder: Path, waiting: Record | None) -> dict[str, set[str]]:
    """Files of the waiting run that a kill kept from moving, or that the user has moved back."""
    here = runs.empty_record(folder)
    for name, sums in waiting.files.items() if waiting else ():
        if not os.path.lexists(folder / REPLACED / name):
            here.files[name] = sums
    return {name: sums for name, sums in here.files.items() if here.owns(name)}


def _current(folder: Path) -> Record:
    if not (folder / MARKER).exists():
        return runs.empty_record(folder)
    record = runs.record_of(folder)
    for name, sums in _strays(folder, _waiting(folder)).items():
        record.files.setdefault(name, set()).update(sums)
    return record


def _results(record: Record) -> list[str]:
    names = (
        name for name in record.files if runs.top_of(name) in runs.RESULTS and "/." not in name
    )
    return [name for name in names if (record.folder / name).exists()]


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
        return FINISHED in run.states, ENSEMBLE in run.files or MODEL in run.files

    if not _results(record):
        return False
    return waiting is None or FINISHED in record.states or progress(record) > progress(waiting)


def _set_aside(folder: Path, kind: str) -> Record:
    """Clear the way for a new run, and give its empty record. A kill at any point loses nothing."""
    record = _current(folder)
    aside = folder / REPLACED
    for name in runs.names_of(kind):
        if os.path.lexists(folder / name) and not record.owns(name):
            keep_beside(folder / name)
    if _displaces(record, _waiting(folder)):
        _remove_waiting(folder)
        make_folder(aside)
        waiting = runs.empty_record(aside)
        waiting.files = _stored(record).files
        waiting.states = {*record.states, _WAITING}
        waiting.save()
        write_bytes(aside / MARKER, (folder / MARKER).read_bytes())
        record = runs.empty_record(folder)
        record.save()
    if (waiting_now := _waiting(folder)) is not None:
        for name in _strays(folder, waiting_now):
            make_folder((aside / name).parent)
            shutil.move(folder / name, aside / name)  # checkpoints/ may be a link to another disk
        for name in waiting_now.files:
            record.remove_empty_folders(name)
    if record.files:
        _stored(record).remove(record.files)
        record.remove_empty_folders(runs.LAST_CHECKPOINT)
    return runs.empty_record(folder)
