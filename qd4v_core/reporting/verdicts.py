"""What every task's report says of its results: how sure a score is, and what is confused."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from qd4v_core.reporting.resampling import FEWEST_UNITS

Confusion = Mapping[tuple[int, int], int]  # by the labelled class and the predicted one

OUT_OF_FOLD = "cross-validation"
_SOME_IMAGES = 100
_WIDE = 10.0  # points
_MOST_SHOWN = 20  # classes
_MOST_STORED = 256


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count} {thing}s"


def interval_of(metrics: Mapping[str, Any]) -> Sequence[float] | None:
    """Of the headline score."""
    fused = metrics.get("intervals", {}).get("fused")
    return fused[metrics["metric"]] if isinstance(fused, Mapping) else fused


def doubt_about(metrics: Mapping[str, Any]) -> str | None:
    """A few sentences, if the score comes from too few images."""
    if "cross_validation" not in metrics:  # a task that has no folds
        return None
    count = metrics["images"]["report"]
    interval = interval_of(metrics)
    if interval is None:
        said = (
            f"This score is from {counted(count, 'image')}, and may be far from that on others. "
            f"An interval needs at least {FEWEST_UNITS} unrelated images, or groups of like size."
        )
    elif count < _SOME_IMAGES and interval[1] - interval[0] > _WIDE:
        said = f"The interval is wide, as the score is from only {count} images."
    else:
        return None
    if (folds := metrics["cross_validation"]) is None:
        return f"{said} Train with --folds 5 to score every image."
    if folds["images"] > count:
        return f"{said} The score from the folds rests on {folds['images']}."
    return f"{said} More labelled images would make it surer."


def as_matrix(confusion: Confusion, count: int) -> list[list[int]] | None:
    if count > _MOST_STORED:
        return None
    return [[confusion.get((row, column), 0) for column in range(count)] for row in range(count)]


def show_confusion(confusion: Confusion, names: Sequence[str]) -> dict[str, Any]:
    """Each labelled class's fractions. Of many classes, those that are most often mistaken."""
    totals, wrong = Counter[int](), Counter[int]()
    for (labelled, _), count in confusion.items():
        totals[labelled] += count
    for (labelled, predicted), count in confusion.items():
        if count and labelled != predicted:
            wrong.update(dict.fromkeys((labelled, predicted), count / totals[labelled]))
    present = sorted({number for pair, count in confusion.items() if count for number in pair})
    most_mistaken = sorted(present, key=lambda number: -wrong[number])[:_MOST_SHOWN]
    shown = sorted(most_mistaken)
    rows = [
        (names[row], [(confusion.get((row, x), 0) / totals[row], x == row) for x in shown])
        for row in shown
        if totals[row]
    ]
    return {"columns": [names[x] for x in shown], "rows": rows, "of": len(present)}
