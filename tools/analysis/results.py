"""Reads runs' ``metrics.json`` as the cells of a table."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.reporting.reports import METRICS_FORMAT


@dataclass(frozen=True)
class Result:
    """`named` says that the user gave the method's name. `weights` are the members'."""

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
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > newest:
            raise InputError(f"{path} has format {found['format']}. Upgrade qd4v.")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Pass a finished run.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not qd4v's. Repeat the run.") from None
    return found


def read_result(text: str) -> Result:
    """From ``RUN`` or ``METHOD=RUN``."""
    name, _, path = ("", "", text) if Path(text).exists() else text.rpartition("=")
    file = Path(path) if Path(path).is_file() else Path(path) / runs.METRICS
    metrics = read_json(file, METRICS_FORMAT)
    try:
        if metrics["fused"] is None:
            raise InputError(f"{file} has no score, since its images had no labels. Leave it out.")
        fit, single = metrics.get("fit") or {}, None
        # A baseline on a trunk that moved with the members is not the single backbone.
        if metrics["members"] and metrics["baseline"] is not None and not fit.get("fine_tuned"):
            # Of unlike backbones, it is the last one.
            backbone = metrics.get("sources", [metrics["backbone"]])[-1]
            single = (backbone + _variant(fit), dict(_scores(metrics, "baseline")))
        method = name or metrics["ensemble"] + _variant(fit)
        weights = [float(x) for x in metrics["weights"][: len(metrics["members"])]]
        scores = dict(_scores(metrics, "fused"))
        return Result(file.parent, method, bool(name), scores, single, metrics["ensemble"], weights)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error!r}). Repeat the run.") from None


def _variant(fit: Mapping[str, Any]) -> str:
    tuned = "LP-FT" if fit.get("method") == "lp_ft" else "fine-tuned"
    return f", {tuned}" * bool(fit.get("fine_tuned")) + ", MeTTA" * (fit.get("views", 1) > 1)


def _scores(metrics: Mapping[str, Any], key: str) -> Iterator[tuple[str, float]]:
    name, fit, metric = metrics["data"], metrics.get("fit") or {}, metrics["metric"]
    if metrics["task"] == "few-shot":
        name += f" {fit['ways']}-way {fit['shots']}-shot"
    elif metrics["task"] == "low-shot":
        name += f" {100 * fit['share']:g}%"
    # Scores on different splits do not belong in one column.
    split = "" if metrics["split"] == "test" else f", {metrics['split']}"
    yield f"{name} ({metric}{split})", float(metrics[key])
    for other, scores in metrics.get("shift", {}).items():
        yield f"{name} to {other} ({metric})", float(scores[key])
