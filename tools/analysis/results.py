"""Reads runs' ``metrics.json`` as the cells of a table."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.reporting.reports import METRICS_FORMAT
from qd4v_core.storage.upgrades import upgraded_results


@dataclass(frozen=True)
class Result:
    """`named` says that the user gave the method's name. `scores` are by task, and `single` has
    the baseline's name and scores. `weights` are the members'.
    """

    run: Path
    method: str
    named: bool
    scores: dict[str, float]
    single: tuple[str, dict[str, float]] | None
    ensemble: str
    weights: list[float]

    @property
    def task(self) -> str:
        return next(iter(self.scores))


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """With today's keys, whichever release wrote it."""
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > newest:
            raise InputError(f"{path} has format {found['format']}. Upgrade qd4v.")
        return upgraded_results(found)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Pass a finished run.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not qd4v's. Repeat the run.") from None


def read_result(text: str) -> Result:
    """From ``RUN`` or ``METHOD=RUN``."""
    name, _, path = ("", "", text) if Path(text).exists() else text.rpartition("=")
    file = Path(path) if Path(path).is_file() else Path(path) / runs.METRICS
    metrics = read_json(file, METRICS_FORMAT)
    try:
        if metrics["fused"] is None:
            raise InputError(f"{file} has no score, since its images had no labels. Leave it out.")
        return _as_result(metrics, file.parent, name)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error!r}). Repeat the run.") from None


def _as_result(metrics: Mapping[str, Any], run: Path, name: str) -> Result:
    fit = metrics.get("fit") or {}
    ensemble = metrics.get("ensemble") or " + ".join(dict.fromkeys(metrics["sources"]))
    single = None
    # A baseline on a trunk that moved with the members is not the single backbone.
    if metrics["members"] and metrics["baseline"] is not None and not fit.get("fine_tuned"):
        single = (_method(metrics["sources"][-1], fit), dict(_scores(metrics, "baseline")))
    return Result(
        run=run,
        method=name or _method(ensemble, fit),
        named=bool(name),
        scores=dict(_scores(metrics, "fused")),
        single=single,
        ensemble=ensemble,
        weights=[float(x) for x in metrics["weights"][: len(metrics["members"])]],
    )


def _method(backbone: str, fit: Mapping[str, Any]) -> str:
    words = [backbone]
    if fit.get("fine_tuned"):
        words.append("LP-FT" if fit.get("method") == "lp_ft" else "fine-tuned")
    if fit.get("views", 1) > 1:
        words.append("MeTTA")
    return ", ".join(words)


def _scores(metrics: Mapping[str, Any], key: str) -> Iterator[tuple[str, float]]:
    name, metric = metrics["data"], metrics["metric"]
    if metrics["task"] == "few-shot":
        name += f" {metrics['fit']['ways']}-way {metrics['fit']['shots']}-shot"
    elif metrics["task"] == "low-shot":
        name += f" {100 * metrics['fit']['fraction']:g}%"
    # Scores on different splits do not belong in one column.
    split = "" if metrics["split"] == "test" else f", {metrics['split']}"
    yield f"{name} ({metric}{split})", float(metrics[key])
    for other, scores in metrics.get("shift", {}).items():
        yield f"{name} to {other} ({metric})", float(scores[key])
