"""Writes the study's tables into its page, between markers such as ``<!-- final -->``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pages import markdown_table, write_between_markers

from study.plan import Cell

ONE, RIVAL, OURS = "one backbone", "multihead", "QD4V"
_MISSING = "not run"

Results = Mapping[tuple[str, str], Sequence[dict[str, Any] | None]]  # by row and column, by seed


def write_tables(cells: Sequence[Cell], results: Path, page: Path) -> None:
    found: dict[str, dict[tuple[str, str], list[Any]]] = {}
    for cell in cells:
        own = found.setdefault(cell.stage, {}).setdefault((cell.row, cell.column), [])
        own.append(cell.read(results))
    found = {stage: own for stage, own in found.items() if any(map(any, own.values()))}
    tables = {stage: _scores(own, stage == "ablations") for stage, own in found.items()}
    if "final" in found:
        tables["margins"] = _margins(found["final"])
    for name, table in tables.items():
        write_between_markers(page, name, table)


def paired_gain(ours: Sequence[Any], theirs: Sequence[Any]) -> tuple[float, float, float] | None:
    """The mean over seeds, and its 95% interval over resampled images, the same for both."""
    if not (ours and theirs) or None in (*ours, *theirs):
        return None
    draws = [np.mean([x["resampled"] for x in side], axis=0) for side in (ours, theirs)]
    means = [np.mean([x["fused"] for x in side]) for side in (ours, theirs)]
    low, high = np.percentile(draws[0] - draws[1], [2.5, 97.5])
    return float(means[0] - means[1]), float(low), float(high)


def _scores(results: Results, with_baseline: bool) -> str:
    def text(seeds: Sequence[Any]) -> str:
        if not (done := [x for x in seeds if x]):
            return _MISSING
        fused, baseline = (np.mean([x[key] for x in done]) for key in ("fused", "baseline"))
        note = f" ({len(done)} of {len(seeds)} seeds)" * (len(done) < len(seeds))
        return f"{fused:.1f}" + f" against {baseline:.1f}" * with_baseline + note

    return _table({key: text(seeds) for key, seeds in results.items()})


def _margins(results: Results) -> str:
    texts = {}
    for rival in (ONE, RIVAL):
        for row, column in results:
            if row == OURS and (rival, column) in results:
                gain = paired_gain(results[row, column], results[rival, column])
                text = _MISSING if gain is None else "{:+.1f} ({:+.1f} to {:+.1f})".format(*gain)
                texts[f"over {rival}", column] = text
    return _table(texts)


def _table(texts: Mapping[tuple[str, str], str]) -> str:
    rows, columns = (list(dict.fromkeys(key[side] for key in texts)) for side in (0, 1))
    cells = ([row, *(texts.get((row, column), "") for column in columns)] for row in rows)
    return markdown_table(["", *columns], cells)
