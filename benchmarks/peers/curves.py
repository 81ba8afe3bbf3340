"""The plot and the table of all the points that are stored."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from pages import markdown_table

from peers.plan import DETECTION, SEGMENTATION, TASKS, Task, point_of

_PRESETS = ("fast", "default", "best")
_COLUMNS = 4
_STYLES = {
    "QD4V": "C0o-",
    "U-Net": "C1s",
    "Fine-tuned DINOv2-S": "C2^",
    "Boosted trees": "C4v",
    "DETR": "C3D",
}
_OF_THE_DEFAULT = {
    "gain": "The default's gain over its heaviest member",
    "AP50": "The default's AP50",
    "mosaic_AP": "The default's AP on 4x4 mosaics, in tiles",
    "peak_gb": "The default's peak memory, GB",
}


def read_results(folder: Path) -> dict[str, Any]:
    paths = {name: folder / f"{name}.json" for name in TASKS}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.is_file()}


def curves_of(name: str, points: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Each method's points, from the quickest."""
    found = {"QD4V": [{**points[x], "preset": x} for x in _PRESETS if x in points]}
    for peer in TASKS[name].peers:
        found[peer] = [x for key, x in points.items() if key.startswith(peer)]
    return {label: sorted(own, key=lambda x: x["seconds"]) for label, own in found.items() if own}


def draw(results: dict[str, Any], path: Path) -> None:
    columns, rows = min(_COLUMNS, len(results)), -(-len(results) // _COLUMNS)
    figure = Figure(figsize=(max(6, 3 * columns), 2.7 * rows + 0.4), dpi=100, layout="constrained")
    lines = {}
    for place, (name, stored) in enumerate(results.items(), 1):
        panel = figure.add_subplot(rows, columns, place, title=name, xscale="log")
        panel.set(xlabel="Minutes", ylabel=f"Test {TASKS[name].metric}")
        panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        panel.xaxis.set_major_formatter("{x:g}")
        panel.margins(0.15)
        for label, own in curves_of(name, stored["points"]).items():
            places = [(x["seconds"] / 60, x["score"]) for x in own]
            (lines[label],) = panel.plot(*zip(*places, strict=True), _STYLES[label])
            for point, at in zip(own, places, strict=True):
                above: Any = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                panel.annotate(point.get("preset", ""), at, fontsize=8, **above)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path)


def _table_of(task: Task, results: dict[str, Any]) -> str:
    """A column for each set that is measured, and their mean."""
    sets = {name: results[name]["points"] for name in task.sets if name in results}
    labels = {x: f"QD4V, `{x}`" for x in _PRESETS}
    labels |= {point_of(peer): f"{peer}, twice the time" for peer in task.peers}
    rows = []

    def add(label: str, point: str, key: str, form: str, mean: bool = False) -> None:
        own = [points.get(point, {}) for points in sets.values()]
        cells = [form.format(x[key], minutes=x["seconds"] / 60) if key in x else "" for x in own]
        average = f"{statistics.mean(x[key] for x in own):.1f}" if mean and all(cells) else ""
        rows.extend([[label, *cells, average]] * any(cells))

    for point, label in labels.items():
        add(label, point, "score", "**{:.1f}** in {minutes:.1f} min", mean=True)
    for peer in task.peers:
        add(f"Steps: {peer}", point_of(peer), "steps", "{:.0f}")
    for key, label in _OF_THE_DEFAULT.items():
        add(label, "default", key, "{:.1f}", mean=True)
    return markdown_table([f"Test {task.metric}", *sets, "Mean"], rows)


def table(results: dict[str, Any]) -> str:
    tasks = [task for task in (SEGMENTATION, DETECTION) if set(task.sets) & set(results)]
    machines = dict[str, list[str]]()
    for name, stored in results.items():
        machines.setdefault(stored["machine"], []).append(f"`{name}`")
    where = [f"{', '.join(names)}: {machine}." for machine, names in machines.items()]
    if missing := [f"`{name}`" for name in TASKS if name not in results]:
        where.append(f"There are no figures for {', '.join(missing)}.")
    return "\n\n".join([*(_table_of(task, results) for task in tasks), *where])
