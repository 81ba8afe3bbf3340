"""Writes the study's tables into its page, between markers such as ``<!-- dinov2 -->``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pages import markdown_table, write_between_markers

from study.plan import Cell

OURS = "QD"
_MISSING = "not run"

Seeds = Sequence[dict[str, Any] | None]


def write_tables(cells: Sequence[Cell], results: Path, page: Path) -> None:
    found: dict[str, dict[str, dict[str, list[Any]]]] = {}
    for cell in cells:
        methods = found.setdefault(cell.table, {}).setdefault(cell.task, {})
        methods.setdefault(cell.method, []).append(cell.read(results))
    for table, tasks in found.items():
        if any(any(seeds) for methods in tasks.values() for seeds in methods.values()):
            write_between_markers(page, table, _table(tasks))


def paired_gain(ours: Sequence[Any], theirs: Sequence[Any]) -> tuple[float, float, float] | None:
    """The mean over seeds, and its 95% interval. Each draw resamples the seeds and the images, and
    is the same for both.
    """
    if None in (*ours, *theirs):
        return None
    pairs = list(zip(ours, theirs, strict=True))
    gains = np.array([np.subtract(a["resampled"], b["resampled"]) for a, b in pairs])
    seeds = np.random.default_rng(0).integers(len(gains), size=gains.shape)
    low, high = np.percentile(np.take_along_axis(gains, seeds, 0).mean(axis=0), [2.5, 97.5])
    return float(np.mean([a["fused"] - b["fused"] for a, b in pairs])), float(low), float(high)


def _table(tasks: Mapping[str, Mapping[str, Seeds]]) -> str:
    """Gains are given on test only, since the choices were made on val."""
    first = next(iter(tasks.values()))
    on_test = all(x["split"] == "test" for own in tasks.values() for x in own[OURS] if x)
    rivals = [method for method in first if method != OURS and on_test]
    rows = [
        [task, *map(_score, own.values()), *(_gain(own[OURS], own[rival]) for rival in rivals)]
        for task, own in tasks.items()
    ]
    return markdown_table(["", *first, *(f"{OURS} less {rival}" for rival in rivals)], rows)


def _score(seeds: Seeds) -> str:
    if not (done := [x["fused"] for x in seeds if x]):
        return _MISSING
    return _figure(np.mean(done)) + f" ({len(done)} of {len(seeds)} seeds)" * (None in seeds)


def _gain(ours: Seeds, theirs: Seeds) -> str:
    gain = paired_gain(ours, theirs)
    return _MISSING if gain is None else "{} ({} to {})".format(*(_figure(x, "+") for x in gain))


def _figure(value: float, sign: str = "") -> str:
    """What rounds to zero has no sign."""
    text = f"{value:{sign}.1f}"
    return text if float(text) else "0.0"
