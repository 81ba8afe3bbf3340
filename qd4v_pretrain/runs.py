"""The one way to own a work directory, and to write a file whole or not at all."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log, said_so_far

METRICS_FORMAT = 1
RUN_FORMAT = 1

ENSEMBLE = "ensemble.safetensors"
MODEL = "model.safetensors"
D2_MODEL = "model_final.pth"
D2_EVENTS = "detectron2"
METRICS = "metrics.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
EVALUATIONS = "evaluations"
INVARIANCE = "invariance.json"
SUBSETS = "subsets.json"
RESAMPLED = "resampled.json"
RADAR = "invariance.png"
STEPS = "steps.jsonl"
TENSORBOARD = "tensorboard"
LOG = "log.txt"
REPLACED = "replaced"

# All that a run writes. Any other file in the directory is the user's, and is never touched.
_RESULTS = (
    *(ENSEMBLE, MODEL, D2_MODEL, CHECKPOINTS),
    *(METRICS, REPORT, EVALUATIONS, INVARIANCE, RADAR, SUBSETS, RESAMPLED),
)
_RECORDS = (LOG, "config.yaml", "config.py", STEPS, TENSORBOARD, "mmengine", D2_EVENTS)
MARKER = ".qd4v-run"
_LOCK = ".lock"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("r+b") as file:  # or a power cut could leave the name with no content
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. What was there is unchanged. "
            "Make room or allow writing, and try again."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> dict[str, Any]:
    record = {"format": METRICS_FORMAT, **metrics}
    text = json.dumps(record, indent=2, allow_nan=False, ensure_ascii=False)
    write_text(folder / METRICS, text + "\n")
    return record


def model_file(run: Path) -> Path:
    if not (run / MODEL).is_file():
        cause = f"holds no {MODEL}" if run.is_dir() else "is not a folder"
        raise InputError(
            f"{run} {cause}. Pass the --work-dir of a finished `qd4v train-seg`, `train-det` "
            "or `linear-eval`."
        )
    return run / MODEL


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {folder} cannot be made: {error.strerror}. Choose another path."
        ) from None


def fingerprint(paths: Sequence[Path]) -> str:
    """Tells one set of files from another, wherever they lie."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def evaluation_folder(run: Path, data: Path, data_fingerprint: str, suffix: str = "") -> Path:
    folder = run / EVALUATIONS / f"{data.resolve().name}-{data_fingerprint[:8]}{suffix}"
    make_folder(folder)
    return folder


def check_free(
    folder: Path,
    kind: str,
    *,
    overwrite: bool = False,
    resume: bool = False,
    inputs: Sequence[Path] = (),
) -> None:
    """Refuse a directory in which a run of the command `kind` would destroy something."""
    if (folder / _LOCK).is_file() and os.environ.get("RANK", "0") == "0":
        _lock(folder).release()
    _check_contents(folder, kind, overwrite, resume, inputs)


def _check_contents(
    folder: Path, kind: str, overwrite: bool, resume: bool, inputs: Sequence[Path] = ()
) -> None:
    if overwrite and resume:
        raise InputError("--overwrite and --resume contradict each other. Pass only one.")
    present = [folder / name for name in _RESULTS + _RECORDS if (folder / name).exists()]
    if present and not (folder / MARKER).exists():
        raise InputError(
            f"{present[0]} is not part of a run, and a run would write over it. "
            "Choose another --work-dir."
        )
    if resume:
        if present and (found := _kind_of(folder)) != kind:
            raise InputError(f"{folder} holds a run of {found}. Choose another --work-dir.")
        return
    if not overwrite and any(path.name in _RESULTS for path in present):
        unfinished = (folder / CHECKPOINTS).exists() and not (folder / METRICS).exists()
        raise InputError(
            f"{folder} already holds a run. Choose another --work-dir, or pass "
            f"{'--resume or ' if unfinished else ''}--overwrite."
        )
    for path in inputs:
        if path.resolve() in [old.resolve() for old in present if old.name in _RESULTS]:
            raise InputError(
                f"{path} is an input, and belongs to the run that would be overwritten. "
                "Choose another --work-dir."
            )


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
    run: Path, earlier: Mapping[str, Any], now: Mapping[str, Any], may_change: Sequence[str]
) -> None:
    """For resuming: a run must go on as it began, but for the settings that `may_change`."""
    changes = {
        name: f"{name} was {earlier[name]!r} and is now {now[name]!r}"
        for name in now
        if name in earlier and earlier[name] != now[name]
    }
    if barred := [text for name, text in changes.items() if not name.startswith(tuple(may_change))]:
        raise InputError(
            f"{run} cannot be resumed: {'; '.join(barred)}. Repeat the command as it was, "
            "or pass --overwrite to start again."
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
        if not resume:
            _set_aside(folder)
        write_text(folder / MARKER, json.dumps({"format": RUN_FORMAT, "kind": kind}) + "\n")
        with logging_to(folder / LOG, log) as handler:
            for record in said_so_far():
                handler.handle(record)
            try:
                yield folder
            except KeyboardInterrupt:
                if kind not in ("invariance", "prune"):
                    log.info("To go on, give the command again with --resume.")
                raise
        if (folder / REPLACED / MARKER).exists():
            _remove_replaced(folder / REPLACED)
    finally:
        lock.release()


def _lock(folder: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is working in {folder}. Wait for it, or choose another --work-dir."
        ) from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}.") from None
    return lock


def _remove_replaced(aside: Path) -> None:
    """The marker goes last, so that what a kill leaves behind is still known to be ours."""
    for name in _RESULTS + _RECORDS:
        _remove(aside / name)
    shutil.rmtree(aside)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _set_aside(folder: Path) -> None:
    aside = folder / REPLACED
    # What a failed attempt left must not displace the finished run that is already waiting.
    keep = any((folder / name).exists() for name in (ENSEMBLE, MODEL, METRICS)) or (
        (folder / CHECKPOINTS).exists() and not aside.exists()
    )
    if keep:
        if (aside / MARKER).exists():
            _remove_replaced(aside)
        elif aside.exists() and (aside.is_file() or any(aside.iterdir())):
            raise InputError(f"{aside} is in the way of --overwrite. Move it elsewhere.")
        aside.mkdir(exist_ok=True)
        (aside / MARKER).touch()
    for path in (folder / name for name in _RESULTS + _RECORDS):
        if keep and path.exists():
            path.replace(aside / path.name)
        else:
            _remove(path)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, the next file that matters will say so, once."""


@contextmanager
def logging_to(path: Path, logger: logging.Logger) -> Iterator[logging.Handler]:
    handler = _LogFile(path, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y/%m/%d %H:%M:%S"))
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
