"""The paper's Figure 4: how each task's fusion weights correlate with the members' invariances."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.reporting.figures import as_png
from qd4v_core.reporting.reports import METRICS_FORMAT, as_csv
from qd4v_pretrain.measure.invariance import INVARIANCE_FORMAT
from qd4v_tools.analysis.results import Result, read_json


def preferences(results: Sequence[Result], run: Path) -> dict[str, bytes]:
    """The plot and its figures by file name, for the results of the ensemble in `run`."""
    measured = read_json(run / runs.INVARIANCE, INVARIANCE_FORMAT)
    label = read_json(run / runs.METRICS, METRICS_FORMAT).get("ensemble")
    transforms = measured["transforms"]
    centred = np.array(measured["centred"])[:-1]  # less the baseline
    if len(centred) < 3:
        raise InputError(f"{run} has {len(centred)} members, and a correlation needs three.")
    own = [x for x in results if x.ensemble == label and len(x.weights) == len(centred)]
    if not own:
        raise InputError(
            f"No run fuses every member of {run}. Pass the --invariance of their ensemble."
        )
    tasks = list(dict.fromkeys(result.task for result in own))
    weights = [np.mean([x.weights for x in own if x.task == task], axis=0) for task in tasks]
    table = np.array([[_pearson(w, column) for column in centred.T] for w in weights])
    rows = (
        [task, *(None if np.isnan(r) else r for r in row)]
        for task, row in zip(tasks, table.tolist(), strict=True)
    )
    return {
        "preferences.csv": as_csv([["Task", *transforms], *rows]).encode(),
        "preferences.png": _plot(table, tasks, transforms, len(centred)),
    }


def _pearson(a: np.ndarray, b: np.ndarray) -> float:
    return np.nan if min(np.ptp(a), np.ptp(b)) < 1e-6 else float(np.corrcoef(a, b)[0, 1])


def _plot(
    table: np.ndarray, tasks: Sequence[str], transforms: Sequence[str], members: int
) -> bytes:
    figure = Figure(
        figsize=(4 + 0.75 * len(transforms), 1.6 + 0.45 * len(tasks)), layout="constrained"
    )
    panel = figure.add_subplot(title=f"Fusion weight against invariance, over {members} members")
    cells = panel.imshow(table, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    panel.set_xticks(range(len(transforms)), transforms, rotation=30, ha="right")
    panel.set_yticks(range(len(tasks)), tasks, parse_math=False)
    for (row, column), r in np.ndenumerate(table):
        if not np.isnan(r):
            colour = "white" if abs(r) > 0.6 else "black"
            panel.text(column, row, f"{r:.2f}", ha="center", va="center", color=colour)
    figure.colorbar(cells, label="Pearson's r")
    return as_png(figure)
