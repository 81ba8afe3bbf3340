"""The plot and the table of all the points that are stored."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from pages import markdown_table

from peers.plan import TASKS

_PRESETS = ("fast", "default", "best")
_COLUMNS = 4


def read_results(folder: Path) -> dict[str, Any]:
    paths = {name: folder / f"{name}.json" for name in TASKS}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.is_file()}


def curves_of(name: str, points: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Each method's points, from the quickest. The peer's trials on val are not among them."""
    peer = TASKS[name].peer
    found = {
        "QD4V": [{**points[x], "preset": x} for x in _PRESETS if x in points],
        f"Fine-tuned {peer}": [x for key, x in points.items() if key.startswith(peer)],
        "Linear probe on DINOv2": [points[x] for x in ["probe"] if x in points],
    }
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
            style = {"Q": "C0o-", "F": "C1s--", "L": "C2^"}[label[0]]
            (lines[label],) = panel.plot(*zip(*places, strict=True), style)
            for point, at in zip(own, places, strict=True):
                above: Any = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                panel.annotate(point.get("preset", ""), at, fontsize=8, **above)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def table(results: dict[str, Any]) -> str:
    rows, machines = [], dict[str, list[str]]()
    for name, stored in results.items():
        machines.setdefault(stored["machine"], []).append(f"`{name}`")
        for label, own in curves_of(name, stored["points"]).items():
            for x in own:
                how = f", `{x['preset']}`" if "preset" in x else ""
                how += f", {x['steps']:.0f} steps at {x['lr']:g}" if "lr" in x else ""
                score = f"{x['score']:.1f} {TASKS[name].metric}"
                rows.append([f"`{name}`", label + how, f"{x['seconds'] / 60:.1f}", score])
    where = [f"{', '.join(names)}: {machine}." for machine, names in machines.items()]
    if missing := [f"`{name}`" for name in TASKS if name not in results]:
        where.append(f"There are no figures for {', '.join(missing)}.")
    return "\n\n".join([markdown_table(["Data", "Method", "Minutes", "Test score"], rows), *where])
