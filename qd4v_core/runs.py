"""The files of a run, and what can be told of a run without owning it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.storage import unrecorded_runs
from qd4v_core.storage.ownership import GROWING, Record

RUN_FORMAT = 2

ENSEMBLE = "ensemble.safetensors"
MODEL = "model.safetensors"
D2_MODEL = "model_final.pth"
D2_EVENTS = "detectron2"
METRICS = "metrics.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
FOLDS = "folds"
LABELLED = "labelled"  # the images and masks of a segmenter that was fitted from Python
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
FINISHED = "finished"  # a state in the record

_STATES = (f"{CHECKPOINTS}/state.safetensors", f"{CHECKPOINTS}/untried.safetensors")
LAST_CHECKPOINT = f"{CHECKPOINTS}/last_checkpoint"
_SEGMENTER = (MODEL, RESAMPLED, SUBSETS, "config.py")
PRUNE_A_DETECTOR = "prune a detector"  # whose run is of the kind that its first word says
_DETECTOR = (MODEL, D2_MODEL, RESAMPLED, "config.yaml")
_COMMON = (LOG, METRICS, REPORT, SPLITS)
# The names that each command needs. Others, such as those of numbered checkpoints, vary.
_NAMES = {
    "pretrain": (*_COMMON, ENSEMBLE, INVARIANCE, RADAR, STEPS, "config.yaml", *_STATES),
    "invariance": (*_COMMON, INVARIANCE, RADAR, "config.yaml"),
    "train-seg": (*_COMMON, *_SEGMENTER, LAST_CHECKPOINT),
    "prune": (*_COMMON, *_SEGMENTER),
    PRUNE_A_DETECTOR: (*_COMMON, *_DETECTOR),
    "distill": (*_COMMON, *_SEGMENTER, LAST_CHECKPOINT),
    "train-det": (*_COMMON, *_DETECTOR, LAST_CHECKPOINT, f"{D2_EVENTS}/{METRICS}"),
    "linear-eval": (*_COMMON, MODEL, RESAMPLED, "config.yaml", *_STATES),
    "few-shot": (*_COMMON, RESAMPLED, "config.yaml"),
}
RESULTS = (
    *(ENSEMBLE, MODEL, D2_MODEL, CHECKPOINTS, FOLDS, LABELLED),
    *(METRICS, REPORT, EVALUATIONS, INVARIANCE, RADAR, SUBSETS, RESAMPLED),
)
LOGS = (LOG, STEPS, TENSORBOARD, "mmengine", D2_EVENTS)
_ALL = (*RESULTS, *LOGS, SPLITS, "config.yaml", "config.py")


def names_of(kind: str) -> Sequence[str]:
    return _NAMES.get(kind, (*_COMMON, MODEL, RESAMPLED, "config.yaml", *_STATES))


def model_file(run: Path) -> Path:
    if not (run / MODEL).is_file():
        cause = f"holds no {MODEL}" if run.is_dir() else "is not a folder"
        if run.suffix.lower() == ".onnx" and run.is_file():
            cause = "is an ONNX file, which only `qd4v predict` and `qd4v.load` take"
        raise InputError(
            f"{run} {cause}. Pass the --work-dir of a finished `qd4v train-seg`, `train-det` "
            "or `linear-eval`."
        )
    return run / MODEL


def empty_record(folder: Path) -> Record:
    return Record(folder / RECORD, _ALL)


def record_of(folder: Path) -> Record:
    """What the run there wrote. For a run that kept no record, what its command must have."""
    record = empty_record(folder)
    if record.path.is_file():
        return record.read()
    kind = None
    with suppress(InputError):
        kind = command_of(folder)
    names = _NAMES.get(str(kind)) or unrecorded_runs.likely_names(folder, _NAMES)
    names = [name for name in names if name != SPLITS]  # which that release did not write
    record.files = {name: {GROWING} for name in unrecorded_runs.files_of(folder, names)}
    # That release left the replaced run in place until the report was written.
    if (REPORT if (folder / REPLACED / MARKER).exists() else METRICS) in record.files:
        record.states.add(FINISHED)
    return record


def top_of(name: str) -> str:
    return name.partition("/")[0]


def require_not_in_a_run(path: Path) -> None:
    """For a file that the user names and lets a command replace."""
    path = path.parent.resolve() / path.name
    for run in (folder for folder in path.parents if (folder / MARKER).is_file()):
        if path.exists() and path.relative_to(run).as_posix() in record_of(run).files:
            raise InputError(f"{path} is part of the run {run}. Choose another --out.")


def command_of(folder: Path) -> object:
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        kind, version = marker["kind"], int(marker["format"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{folder / MARKER} is damaged. Pass --overwrite.") from None
    if version > RUN_FORMAT:
        raise InputError(f"{folder} has format {version}. Upgrade qd4v.")
    return kind


def is_run_of(folder: Path, kind: str) -> bool:
    return (folder / MARKER).is_file() and command_of(folder) == kind


def require_same(
    run: Path,
    earlier: Mapping[str, Any],
    now: Mapping[str, Any],
    may_change: Sequence[str],
    remedy: str = "pass --overwrite",
) -> None:
    """For resuming: a run must go on as it began, but for the settings that `may_change`."""
    changes = {
        name: f"{name} was {earlier[name]!r} and is now {now[name]!r}"
        for name in now
        if name in earlier and earlier[name] != now[name]
    }
    barred = [text for name, text in changes.items() if not name.startswith(tuple(may_change))]
    if barred:
        raise InputError(
            f"{run} cannot be resumed: {'; '.join(barred)}. Repeat the command as it was, "
            f"or {remedy} to start again."
        )
    for text in changes.values():
        log.warning(f"Resuming although {text}.")
