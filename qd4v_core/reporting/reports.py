"""Shows results: as a table on the console, as CSV, and as a page with its images inside."""

import base64
import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from qd4v_core import __version__
from qd4v_core.progress import log, warnings_so_far
from qd4v_core.reporting.learning_curves import advice_from
from qd4v_core.reporting.score_tables import (
    SCRIBBLE_MIOU,
    branch_rows,
    class_rows,
    class_table,
    metric_title,
    shown_score,
    titles_in,
)
from qd4v_core.reporting.verdicts import OUT_OF_FOLD, counted, doubt_about, interval_of
from qd4v_core.runs import MARKER, METRICS, REPORT
from qd4v_core.storage.ownership import Folder, encode_image

METRICS_FORMAT = 2
CARVED = "part of train"  # what metrics.json calls reported images that were carved from train
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def write_metrics(folder: Folder, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the run's ``warnings``, unless `metrics` has its own."""
    record = {"format": METRICS_FORMAT, **metrics}
    record.setdefault("warnings", _warnings_of(folder.path))
    text = json.dumps(record, indent=2, allow_nan=False, ensure_ascii=False)
    folder.write(METRICS, text + "\n")
    return record


def _warnings_of(folder: Path) -> list[str]:
    """A run that is scored again keeps those of its training."""
    earlier = []
    if (folder / MARKER).is_file():
        with suppress(OSError, ValueError, LookupError, TypeError):
            earlier = [str(x) for x in json.loads((folder / METRICS).read_bytes())["warnings"]]
    # A file's name may be in any encoding.
    said = [text.encode(errors="backslashreplace").decode() for text in warnings_so_far()]
    return list(dict.fromkeys([*earlier, *said]))


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    file = io.StringIO()
    for row in rows:
        cells = (f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA) else x for x in row)
        csv.writer(file).writerow(cells)
    return file.getvalue().replace("\r\n", "\n")


def headline(scores: Mapping[str, Mapping[str, Any]], metric: str) -> dict[str, Any]:
    """What every ``metrics.json`` begins with, from the scores of each branch and of ``fused``."""
    members = {name: own[metric] for name, own in scores.items()}
    fused = members.pop("fused")
    baseline = members.pop("baseline", None)
    return {"fused": fused, "baseline": baseline, "members": list(members.values())}


def inline_image(image: Image.Image, longest: int = 480) -> str:
    small = image.copy()
    small.thumbnail((longest, longest))
    jpeg = encode_image(small, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def inline_png(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def report(
    folder: Folder, metrics: Mapping[str, Any], package: str, page: str, **values: Any
) -> None:
    """Writes the page and logs its tables. The template gets the `metrics` as ``m``."""
    shown = {"titles": titles_in(metrics), "by_class": class_table(metrics)}
    folder.write(REPORT, render(package, page, m=metrics, **shown, **values))
    for table in (class_rows(metrics), branch_rows(metrics)):
        if table:
            log.info(f"\n{as_table(table)}")
    log.info("")
    for sentence in _findings(metrics):
        log.info(sentence)
    log.info(f"Report: {folder.path / REPORT}")


def _findings(metrics: Mapping[str, Any]) -> list[str]:
    said = []
    if "scores" in metrics:
        said.append(score_in_words(metrics))
    if (folds := metrics.get("cross_validation")) and metrics["split"] != OUT_OF_FOLD:
        said.append(out_of_fold_in_words(folds))
    if doubt := doubt_about(metrics):
        said.append(doubt)
    if advice := advice_from(metrics.get("learning_curve")):
        said.append(advice)
    if count := len(metrics["warnings"]):
        said.append(f"The report lists the run's {counted(count, 'warning')}.")
    return said


def score_in_words(metrics: Mapping[str, Any]) -> str:
    score = f"{shown_score(metrics['fused'])} {metric_title(metrics['metric'])}"
    images = counted(metrics["images"]["report"], "image")
    said = f"The model scores {score} on {images} ({split_title(metrics['split'])})"
    if interval := interval_of(metrics):
        said += f", with a 95% interval of {interval[0]:.1f} to {interval[1]:.1f}"
        if metrics["task"] in ("few-shot", "low-shot"):
            said += " over draws from these images"
    if metrics["metric"] == SCRIBBLE_MIOU:
        said += (
            f". Only {metrics['labelled_fraction']:.1%} of their pixels have a label, and few at "
            "an edge, so whole masks would score lower"
        )
    return f"{said}."


def out_of_fold_in_words(folds: Mapping[str, Any]) -> str:
    score = f"{shown_score(folds['fused'])} {metric_title(folds['metric'])}"
    said = f"Out of fold, {folds['images']} images score {score}"
    if interval := folds["interval"]:
        said += f", with a 95% interval of {interval[0]:.1f} to {interval[1]:.1f}"
    return f"{said}."


def render(package: str, page: str, **values: Any) -> str:
    """Fill one of `package`'s templates. Every value is escaped, so users' names stay text."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "qd4v_core")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        score=shown_score,
        metric=metric_title,
        split=split_title,
        in_words=score_in_words,
        out_of_fold=out_of_fold_in_words,
        doubt=doubt_about,
        advice=advice_from,
        branch_rows=branch_rows,
    )
    return environment.get_template(f"{page}.html").render(version=__version__, **values)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (2 + max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))
    return "\n".join(row[0].ljust(first) + "".join(map(str.rjust, row[1:], widths)) for row in rows)


def split_title(split: str) -> str:
    return "a part of train" if split == CARVED else split
