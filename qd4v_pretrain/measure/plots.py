"""The radar of invariances and the loss curves, as PNG files' bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from qd4v_core.reporting.figures import as_png
from qd4v_pretrain.augment.transforms import RADAR

_CURVE_POINTS = 100


def radar(invariance: Mapping[str, Any], names: Sequence[str]) -> bytes:
    """The paper's eight axes come first, in its order, and then any others."""
    measured = invariance["transforms"]
    axes = [name for name in dict.fromkeys([*RADAR, *measured]) if name in measured]
    ring = [measured.index(name) for name in (*axes, axes[0])]
    angles = np.linspace(0, 2 * np.pi, len(ring))
    # A layout engine misjudges polar axes. The saved image grows around whatever is drawn.
    figure = Figure(figsize=(10.4, 5))
    spacing = {"left": 0.05, "right": 0.95, "bottom": 0.11, "top": 0.9, "wspace": 0.35}
    panels: Any = figure.subplots(1, 2, subplot_kw={"projection": "polar"}, gridspec_kw=spacing)
    for panel, kind in zip(panels, ("centred", "raw"), strict=True):
        values = np.array(invariance[kind])[:, ring]
        for name, row in zip(names, values, strict=True):
            style = {"color": "black", "linestyle": "--"} if name == "baseline" else {}
            panel.plot(angles, row, marker=".", label=name, **style)
        panel.set(title=f"{kind.capitalize()} invariance", ylim=(min(0, values.min()), 1))
        panel.set_theta_offset(np.pi / 2)
        panel.set_theta_direction(-1)
        panel.set_xticks(angles[:-1], axes)
        panel.tick_params(axis="x", pad=12)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0.02)}
    figure.legend(*panel.get_legend_handles_labels(), ncols=7, **below)
    return as_png(figure, bbox_inches="tight")


def loss_curves(records: Sequence[Mapping[str, float]]) -> bytes:
    """A panel for each term, averaged over runs of steps."""
    terms = [name for name in records[0] if name not in ("step", "lr")]
    groups = np.array_split(np.arange(len(records)), min(_CURVE_POINTS, len(records)))
    figure = Figure(figsize=(2.6 * len(terms), 2.6), layout="constrained")
    for panel, term in zip(figure.subplots(1, len(terms), squeeze=False)[0], terms, strict=True):
        table = np.array([(record["step"], record[term]) for record in records])
        means = np.array([table[group].mean(axis=0) for group in groups])
        panel.plot(*means.T, marker="." if len(groups) < 20 else None)
        panel.set(title=term, xlabel="step")
    return as_png(figure)
