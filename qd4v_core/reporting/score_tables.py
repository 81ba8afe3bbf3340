"""The tables that lead a report, on its page and on the console: by class, and by branch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SCRIBBLE_MIOU = "scribble_mIoU"
_METRICS = {
    SCRIBBLE_MIOU: "mIoU on scribbles",
    "mean_per_class": "mean accuracy per class",
    "top1": "top-1",
    "R2": "R²",
    "mask_AP": "mask AP",
    "keypoint_AP": "keypoint AP",
}
_MOST_CLASSES = 40  # that are all listed
_WORST_CLASSES = 15  # that are listed, of more


class ClassRow(NamedTuple):
    name: str
    scores: Sequence[float | None]


class ClassTable(NamedTuple):
    """`leading` has all the `rows` or, of many classes, the worst first."""

    heading: str
    columns: list[str]
    rows: list[ClassRow]
    leading: list[ClassRow]
    means: list[float | None]


def shown_score(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.1f}"


def metric_title(metric: str) -> str:
    return _METRICS.get(metric, metric)


def branch_titles(names: Sequence[str], sources: Sequence[str]) -> dict[str, str]:
    """What a user is shown for each branch's name. Only the branches of one backbone are members
    and a baseline. A single model, and unlike backbones, go by their `sources`.
    """
    if len(names) > 1 and len(set(sources)) == 1:
        return {name: name for name in names}
    uses = Counter(sources)
    titles = {}
    for number, (name, source) in enumerate(zip(names, sources, strict=True)):
        titles[name] = source if uses[source] == 1 else f"{source} (branch {number})"
    return titles


def titles_in(metrics: Mapping[str, Any]) -> dict[str, str]:
    names = metrics["branches"]
    return branch_titles(names, metrics.get("sources") or [metrics["backbone"]] * len(names))


def class_table(metrics: Mapping[str, Any]) -> ClassTable | None:
    """The whole model's scores. None for a task that has none by class."""
    if not (columns := _class_columns(metrics)):
        return None
    heading = "target" if metrics["task"] == "regression" else "class"
    each = zip(*(scores for scores, _ in columns.values()), strict=True)
    rows = [ClassRow(*row) for row in zip(metrics["classes"], each, strict=True)]
    leading = rows
    if len(rows) > _MOST_CLASSES:
        scored = [row for row in rows if row.scores[0] is not None]
        leading = sorted(scored, key=lambda row: row.scores[0] or 0)[:_WORST_CLASSES]
    return ClassTable(heading, list(columns), rows, leading, [x for _, x in columns.values()])


def _class_columns(metrics: Mapping[str, Any]) -> dict[str, tuple[Sequence[Any], float | None]]:
    """By their titles, each class's score and the mean. Any task gets a column for its leading
    metric by scoring ``each``, or that metric under ``by_class``.
    """
    fused = metrics.get("scores", {}).get("fused", {})
    if metrics["task"] == "segmentation" and "IoU" in fused:
        title = "IoU on scribbles" if metrics["metric"] == SCRIBBLE_MIOU else "IoU"
        return {title: (fused["IoU"], fused["mIoU"])}
    if "each" in fused and "mean_per_class" in fused:
        return {"accuracy": (fused["each"], fused["mean_per_class"])}
    if "each" in fused:
        key = "R2" if "R2" in fused else metrics["metric"]
        return {metric_title(key): (fused["each"], fused[key])}
    if "by_class" in fused:
        keys = _leading_keys(metrics)
        return {metric_title(key): (fused["by_class"][key], fused[key]) for key in keys}
    return {}


def class_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    if (table := class_table(metrics)) is None:
        return []
    heading, mean = table.heading, "mean"
    if len(table.leading) < len(table.rows):
        heading = f"the worst {len(table.leading)} of {len(table.rows)}"
        mean = "mean of all"
    rows = [*table.leading, ClassRow(mean, table.means)]
    return [[heading, *table.columns], *([x.name, *map(shown_score, x.scores)] for x in rows)]


def branch_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    """A single model has none, but for its invariances."""
    titles = titles_in(metrics)
    if "invariance" in metrics:
        return _invariance_rows(metrics, list(titles.values()))
    if len(titles) == 1:
        return []
    keys = _leading_keys(metrics)
    weights = {name: f"{x:.2f}" for name, x in zip(titles, metrics["weights"], strict=True)}
    rows = [["branch", *map(metric_title, keys), "weight"]]
    for name, scores in metrics["scores"].items():
        row = [titles.get(name, name), *(shown_score(scores[key]) for key in keys)]
        rows.append([*row, weights[name]] if name in weights else row)
    return rows


def _leading_keys(metrics: Mapping[str, Any]) -> list[str]:
    if metrics["task"] != "detection":
        return [metrics["metric"]]
    return ["AP", "AP50", "AP75", *(key for key in ("mask_AP", "keypoint_AP") if key in metrics)]


def _invariance_rows(metrics: Mapping[str, Any], titles: Sequence[str]) -> list[list[str]]:
    scores = [*metrics["members"], metrics["baseline"]]
    rows = [["branch", metrics["metric"], "agrees", *metrics["invariance"]["transforms"]]]
    each = zip(titles, scores, metrics["agreement"], metrics["invariance"]["centred"], strict=False)
    for title, score, agreed, cosines in each:
        rows.append(
            [title, shown_score(score), shown_score(agreed), *(f"{x:.2f}" for x in cosines)]
        )
    if metrics["fused"] is None:  # there are no labels
        return [[title, *rest] for title, _, *rest in rows]
    if len(titles) > 1:
        rows.append(["fused", shown_score(metrics["fused"])])
    return rows
