"""What every task's report says of its results: how sure a score is, which classes are confused,
and whether more labels would help.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

Confusion = Mapping[tuple[int, int], int]  # by the labelled class and the predicted one

_FEW_IMAGES, _SOME_IMAGES, _WIDE = 20, 100, 10.0
_MOST_SHOWN, _MOST_STORED = 20, 256  # classes
_CLEAR_GAIN, _SLIGHT_GAIN = 1.0, 0.3  # points for each doubling
_FEW_SCORED = 8


def counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count} {thing}s"


def interval_of(metrics: Mapping[str, Any]) -> Sequence[float] | None:
    """Of the headline score."""
    fused = metrics.get("intervals", {}).get("fused")
    return fused[metrics["metric"]] if isinstance(fused, Mapping) else fused


def doubt_about(metrics: Mapping[str, Any]) -> str | None:
    """A sentence, if the score comes from too few images."""
    if "cross_validation" not in metrics:  # a task that has no folds
        return None
    count, (low, high) = metrics["images"]["report"], interval_of(metrics) or (0, 0)
    if count >= _SOME_IMAGES or (count >= _FEW_IMAGES and high - low <= _WIDE):
        return None
    said = f"This score comes from only {count} image{'s' * (count != 1)}, too few to trust"
    said += ", and its interval is as unsure." if count < _FEW_IMAGES else "."
    if (folds := metrics["cross_validation"]) is None:
        return f"{said} Train with --folds 5 to score every image."
    if folds["images"] > count:
        return f"{said} The score from --folds rests on {folds['images']}."
    return f"{said} Even with --folds, only more labelled images can make it surer."


def summarise_folds(
    scores: Mapping[str, Any], interval: Sequence[float] | None, each: Sequence[float], images: int
) -> dict[str, Any]:
    """``cross_validation`` in ``metrics.json``, from the `headline` of all out-of-fold images."""
    by_fold = [x if x is not None and math.isfinite(x) else None for x in each]
    return {"folds": len(each), "images": images, **scores, "interval": interval, "each": by_fold}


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
    shown = sorted(sorted(present, key=lambda x: -wrong[x])[:_MOST_SHOWN])
    rows = [
        (names[row], [(confusion.get((row, x), 0) / totals[row], x == row) for x in shown])
        for row in shown
        if totals[row]
    ]
    return {"columns": [names[x] for x in shown], "rows": rows, "of": len(present)}


def as_curve(
    points: Mapping[int, float], metric: str, scored: int, learner: str
) -> dict[str, Any] | None:
    """``learning_curve`` in ``metrics.json``. `points` has the score, on `scored` other images,
    that the `learner` gets from each number of images.
    """
    known = sorted((count, x) for count, x in points.items() if count and math.isfinite(x))
    if len(known) < 2:
        return None
    images, scores = map(list, zip(*known, strict=True))
    slope = (scores[-1] - scores[0]) / math.log2(images[-1] / images[0])
    about = {"metric": metric, "scored_on": scored, "learner": learner}
    return {"images": images, "scores": scores, "gain_per_doubling": slope, **about}


def read_curve(curve: Mapping[str, Any]) -> str:
    gain, (*_, before, last) = curve["gain_per_doubling"], curve["scores"]
    added = f"each doubling of the images has added {gain:.1f} points"
    if 100 - last < _CLEAR_GAIN:
        said = "The curve has reached the top, so these images cannot show a gain from more labels."
    elif gain >= _CLEAR_GAIN and last - before >= _SLIGHT_GAIN:
        said = f"More labels would probably help: {added}."
    elif gain >= _SLIGHT_GAIN:
        said = (
            f"More labels would probably help a little: {added}, and the last {last - before:.1f}."
        )
    else:
        said = "The curve is flat, so more labels of the same kind would probably change little."
    count = curve["scored_on"]
    rough = f" That is a rough guide, from only {count} scored image{'s' * (count != 1)}."
    return said + rough * (count < _FEW_SCORED)
