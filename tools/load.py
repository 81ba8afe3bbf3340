"""``qd4v.load``: a finished run, or its ONNX file, as a model that can be called on images."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError
from qd4v_core.isolation import own_random_numbers, quiet_imports
from qd4v_core.settings import checked
from qd4v_tools.console import PathLike, named_bands
from qd4v_tools.tasks import TASKS, given, require_taken, task_of

if TYPE_CHECKING:
    from qd4v_core.prediction.model import Model, Predicts

_loading = threading.Lock()


def load(
    run: PathLike,
    device: str = "auto",
    *,
    tile: int | None = None,
    min_score: float | None = None,
    bands: Sequence[int] | None = None,
    whole_scenes: bool | None = None,
) -> Model[Any]:
    """`run` may be a file of `export`. Of a run, only ``model.safetensors`` is read. The keywords
    are those of `predict`.
    """
    flags = given(tile=tile, whole_scenes=whole_scenes, min_score=min_score)
    return open_model(Path(run), device, flags, bands)


def is_exported(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def open_model(
    path: Path, device: str, flags: Mapping[str, Any], bands: Sequence[int] | None, *asked: str
) -> Model[Any]:
    """The model has to take the `flags`, and any others that are `asked` for."""
    bands = named_bands(bands)
    if "min_score" in flags:
        least = checked("--min-score", flags["min_score"], float, ge=0, le=1)
        flags = {**flags, "min_score": least}
    with _loading, quiet_imports():
        from qd4v_core.prediction.model import Model

        open_predictor = _of_file if is_exported(path) else _of_run
        predictor, facts = open_predictor(path, device, flags, [*asked, *flags])
        return Model(predictor, bands, bool(facts.get("eight_bits")))


def _of_run(
    run: Path, device: str, flags: Mapping[str, Any], asked: Sequence[str]
) -> tuple[Predicts, Mapping[str, Any]]:
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline.storing import load_model

    task = task_of(run, *asked)
    chosen = choose_device(device)
    with own_random_numbers():
        model = load_model(task, run)
        return task.predictor(model, chosen, flags), model.record


def _of_file(
    path: Path, device: str, flags: Mapping[str, Any], asked: Sequence[str]
) -> tuple[Predicts, Mapping[str, Any]]:
    from qd4v_core.exporting.runtime import ExportedFile

    if device not in ("auto", "cpu"):
        raise InputError(
            f"{path} runs on the CPU, and --device is {device}. Leave that out, or pass its run."
        )
    file = ExportedFile(path)
    if file.kind not in TASKS or not TASKS[file.kind].exported:
        raise InputError(f"{path} holds a {file.kind}, which this qd4v cannot run. Upgrade qd4v.")
    require_taken(path, file.kind, *asked)
    if "tile" in flags:
        raise InputError(f"The tiles of {path} are fixed. Leave out --tile, or pass its run.")
    if "whole_scenes" in flags:
        flag = "--whole-scenes" if flags["whole_scenes"] else "--no-whole-scenes"
        raise InputError(
            f"The scale of {path} is fixed. Leave out {flag}, or export its run with that flag."
        )
    make: Any = resolve_name(TASKS[file.kind].exported)
    try:
        return make(file, flags), file.metadata
    except (LookupError, TypeError, ValueError, AttributeError, InputError) as error:
        raise file.damaged(f"its metadata describes no {file.kind} ({error!r})") from None
