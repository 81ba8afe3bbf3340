"""The table of tasks, and the one place where flags become settings.

A task is imported only when it is needed, and with it its framework.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError
from qd4v_tools.console import as_sources, named_bands

if TYPE_CHECKING:
    from qd4v_core.pipeline.task import AnyTask


@dataclass(frozen=True)
class Entry:
    """`where` is the task's class, as ``module:Class``, and `title` what ``--task`` calls it.

    `keys` has the setting that each flag of its training command stands for. `takes` has the other
    commands and flags that only some tasks have, and `to_audit` the flags that `audit` assumes.
    `exported` is the predictor of its ONNX files, which needs no framework.
    """

    where: str
    command: str
    title: str
    keys: Mapping[str, str]
    takes: Collection[str] = ()
    to_audit: Mapping[str, object] = field(default_factory=lambda: {"folds": 5})
    exported: str = ""


_READING = ("images", "drawn_on", "bands", "folds", "groups")
_DENSE = ("prune", "tile", "whole_scenes", "format")

TASKS = {
    "segmenter": Entry(
        "qd4v_dense.pixels.task.segmentation:Segmentation",
        "train-seg",
        "segmentation",
        keys={
            "data": "dataset.root",
            **{flag: f"dataset.{flag}" for flag in (*_READING, "masks", "classes", "ignore_index")},
            "backbone": "model.backbone.source",
            "seed": "randomness.seed",
            **{flag: flag for flag in ("preset", "whole_scenes", "load_from", "max_side", "amp")},
            **{flag: flag for flag in ("unlabelled", "invariant_to")},
        },
        takes=(*_DENSE, "distill", "tta", "masks", "ignore_index", "map_back"),
        to_audit={"folds": 5, "unlabelled": False},
        exported="qd4v_dense.inference.segmenters:OnnxSegmenter",
    ),
    "detector": Entry(
        "qd4v_dense.det.task.detection:Detection",
        "train-det",
        "detection",
        keys={
            "data": "QD4V.DATA.ROOT",
            **{flag: f"QD4V.DATA.{flag.upper()}" for flag in _READING},
            "backbone": "QD4V.BACKBONES",
            "seed": "SEED",
            "preset": "QD4V.PRESET",
            "whole_scenes": "QD4V.TILES.WHOLE_SCENES",
            "amp": "SOLVER.AMP.ENABLED",
        },
        takes=(*_DENSE, "min_score", "small"),
        # Each of a detector's folds is a whole training, so it gets fewer and lighter ones.
        to_audit={"folds": 3, "preset": "fast"},
        exported="qd4v_dense.inference.detectors:OnnxDetector",
    ),
    "readout": Entry(
        "qd4v_tools.readout.task:Readouts",
        "linear-eval",
        "readout",
        keys={flag: flag for flag in ("data", *_READING, "backbone", "seed", "shift", "method")},
        takes=("shift",),
        exported="qd4v_tools.readout.results:OnnxReadout",
    ),
}
_COMMANDS = ("prune", "distill")


def task_named(kind: str) -> AnyTask:
    make: Any = resolve_name(TASKS[kind].where)
    return make()


def model_kind(run: Path) -> str:
    from qd4v_core.runs import model_file
    from qd4v_core.storage.tensor_files import kind_of

    path = model_file(run)
    if (kind := str(kind_of(path))) not in TASKS:
        raise InputError(f"{path} is of the kind '{kind}'. Pass a {' or a '.join(TASKS)}.")
    return kind


def task_of(run: Path, *asked: str) -> AnyTask:
    """That of a finished run, which has to take the flags and commands that are `asked` for."""
    kind = model_kind(run)
    require_taken(run, kind, *asked)
    return task_named(kind)


def require_taken(model: Path, kind: str, *asked: str) -> None:
    for name in asked:
        kinds = [other for other, entry in TASKS.items() if name in entry.takes]
        if kinds and kind not in kinds:
            written = name if name in _COMMANDS else _as_written(name)
            raise InputError(
                f"{model} holds a {kind}, and `{written}` is for "
                f"{' and '.join(f'{other}s' for other in kinds)}. "
                f"Pass a run of {' or '.join(TASKS[other].command for other in kinds)}."
            )


def given(**flags: Any) -> dict[str, Any]:
    """Those that were not left out, as plain data. A switch that is off is to be passed as None."""
    readers: dict[str, Any] = {"backbone": as_sources, "bands": named_bands}
    found = {}
    for flag, value in flags.items():
        if flag in readers:
            value = readers[flag](value)
        if value is not None:
            found[flag] = fspath(value) if isinstance(value, PathLike) else value
    return found


def options_of(
    kind: str, flags: Mapping[str, Any], cfg_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """A task's settings by their dotted keys. A flag overrides an option."""
    entry, options = TASKS[kind], dict(cfg_options or {})
    for flag, value in flags.items():
        if flag not in entry.keys:
            raise InputError(f"{_as_written(flag)} is not for {entry.title}. Leave it out.")
        options[entry.keys[flag]] = value
    return options


def train_task(
    kind: str,
    config: Path | None,
    options: Mapping[str, Any],
    work_dir: Path,
    *,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
    alone: bool = False,
) -> dict[str, Any]:
    """Gives the contents of ``metrics.json``. Unless it works `alone`, it joins any other processes
    that torchrun started.
    """
    from qd4v_core.devices import choose_device
    from qd4v_core.parallel.processes import Processes, join_processes
    from qd4v_core.pipeline.training import train

    task = task_named(kind)
    joined = nullcontext(Processes(choose_device(device))) if alone else join_processes(device)
    with joined as processes:
        with processes.together():
            settings = task.configure(config, options, processes.device)
        return train(task, settings, work_dir, processes, overwrite=overwrite, resume=resume)


def _as_written(flag: str) -> str:
    return "--" + flag.replace("_", "-")
