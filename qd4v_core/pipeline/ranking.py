"""A ranked list of images with their reasons, as `audit` and `suggest` write it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from qd4v_core.reporting.reports import as_csv, render
from qd4v_core.storage.ownership import Folder

NOTHING = "Nothing stands out."
STANDS_OUT = 3.0  # in the units of `unusual`


class Finding(NamedTuple):
    """The higher its `score`, the more urgent."""

    score: float
    reason: str


class Suspect(NamedTuple):
    """`draw` gives its labels beside what was predicted."""

    name: str
    finding: Finding
    draw: Callable[[], Image.Image]


def unusual(values: np.ndarray, least_spread: float) -> np.ndarray:
    """How far above the median each lies, in spreads that a few wrong labels do not widen."""
    median, upper = np.quantile(values, (0.5, 0.75))
    return (values - median) / max(1.48 * (upper - median), least_spread)


def combined(
    signs: Sequence[Sequence[tuple[float, str]]],
    least_spreads: Sequence[float],
    precedence: Sequence[float],
) -> list[Finding]:
    """From each image's signs of a fault, which are figures with their words.

    Of the signs that stand out, one that names a cause has `precedence` over a mere misfit.
    """
    values = np.array([[value for value, _ in own] for own in signs])
    scores = np.stack([unusual(*pair) for pair in zip(values.T, least_spreads, strict=True)], 1)
    found = []
    for own, row in zip(signs, scores, strict=True):
        score = float(np.linalg.norm(row.clip(min=0)) + row.mean() / 100)  # which breaks ties
        best = int(np.argmax(row + (row > STANDS_OUT) * np.array(precedence)))
        found.append(Finding(score, own[best][1] if score > STANDS_OUT else NOTHING))
    return found


def side_by_side(panels: Sequence[Image.Image]) -> Image.Image:
    (width, height), gap = panels[0].size, 4
    sheet = Image.new("RGB", (len(panels) * (width + gap) - gap, height), "white")
    for index, panel in enumerate(panels):
        sheet.paste(panel, (index * (width + gap), 0))
    return sheet


def write_ranking(
    folder: Folder, name: str, rows: Sequence[Mapping[str, Any]], **values: Any
) -> None:
    """A table with the `rows`, and the page of the same `name`, which takes the `values`."""
    table = f"{name}.csv"
    folder.write(table, as_csv([list(rows[0]), *(list(row.values()) for row in rows)]))
    folder.write(f"{name}.html", render("qd4v_core", name, rows=rows, table=table, **values))
