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

from qd4v_pretrain import __version__
from qd4v_pretrain.core.progress import log, warnings_so_far
from qd4v_pretrain.core.runs import MARKER, METRICS, REPORT, write_text
from qd4v_pretrain.core.settings import both_spellings
from qd4v_pretrain.core.verdicts import counted, doubt_about, interval_of, read_curve

METRICS_FORMAT = 1
CARVED = "part of train"  # what metrics.json calls reported images that were carved from train
OUT_OF_FOLD = "cross-validation"
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the run's ``warnings``, unless `metrics` has its own."""
    record = both_spellings({"format": METRICS_FORMAT, **metrics})
    record.setdefault("warnings", _warnings_of(folder))
    if "fit" in record:
        record["fit"] = both_spellings(record["fit"])
    text = json.dumps(record, indent=2, allow_nan=False, ensure_ascii=False)
    write_text(folder / METRICS, text + "\n")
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
    fused, baseline = members.pop("fused"), members.pop("baseline", None)
    return {"fused": fused, "baseline": baseline, "members": list(members.values())}


def inline_image(image: Image.Image, longest: int = 480) -> str:
    small, encoded = image.copy(), io.BytesIO()
    small.thumbnail((longest, longest))
    small.save(encoded, format="JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def inline_png(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def report(
    folder: Path, metrics: Mapping[str, Any], package: str, page: str, **values: Any
) -> None:
    write_text(folder / REPORT, render(package, page, m=metrics, **values))
    log.info(f"\n{_score_table(metrics)}\n")
    if interval := interval_of(metrics):
        log.info(f"The 95% interval of the fused score is {' to '.join(map(_shown, interval))}.")
    if (folds := metrics.get("cross_validation")) and metrics["split"] != OUT_OF_FOLD:
        spread = " to ".join(map(_shown, folds["interval"] or ())) or "no interval"
        log.info(f"Out of fold, {folds['images']} images score {folds['fused']:.1f} ({spread}).")
    if doubt := doubt_about(metrics):
        log.info(doubt)
    if curve := metrics.get("learning_curve"):
        log.info(read_curve(curve))
    if count := len(metrics["warnings"]):
        log.info(f"The report lists the run's {counted(count, 'warning')}.")
    log.info(f"Report: {folder / REPORT}")


def render(package: str, page: str, **values: Any) -> str:
    """Fill one of `package`'s templates. Every value is escaped, so users' names stay text."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "qd4v_pretrain")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        score=_shown, split=split_title, doubt=doubt_about, verdict=read_curve
    )
    return environment.get_template(f"{page}.html").render(version=__version__, **values)


def _score_table(metrics: Mapping[str, Any]) -> str:
    scores = [*metrics["members"], metrics["baseline"]]
    if "invariance" in metrics:
        columns = ["agrees", *metrics["invariance"]["transforms"]]
        pairs = zip(metrics["agreement"], metrics["invariance"]["centred"], strict=False)
        extras = [[_shown(agreed), *(f"{x:.2f}" for x in row)] for agreed, row in pairs]
    else:
        columns, extras = ["weight"], [[f"{weight:.2f}"] for weight in metrics["weights"]]
    more = ["AP50", "AP75"] if metrics["metric"] == "AP" else []
    more += [key for key in ("mask_AP", "keypoint_AP") if key in metrics]

    def others(name: str) -> list[str]:
        return [_shown(metrics["scores"][name][key]) for key in more]

    rows = [[split_title(metrics["split"]), metrics["metric"], *more, *columns]]
    for name, score, extra in zip(metrics["outputs"], scores, extras, strict=False):
        rows.append([name, _shown(score), *others(name), *extra])
    if metrics["fused"] is None:  # there are no labels
        return as_table([[name, *rest] for name, _, *rest in rows])
    rows.append(["fused", _shown(metrics["fused"]), *others("fused")])
    return as_table(rows)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (2 + max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))
    return "\n".join(row[0].ljust(first) + "".join(map(str.rjust, row[1:], widths)) for row in rows)


def split_title(split: str) -> str:
    return "a part of train" if split == CARVED else split


def _shown(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.1f}"
