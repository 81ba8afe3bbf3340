"""Shows what a check found: on the console, as ``check.json``, and as a page of images."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from qd4v_core.errors import InputError, Section
from qd4v_core.progress import log
from qd4v_core.reporting.reports import as_table, inline_image, render
from qd4v_core.storage.outputs import Outputs
from qd4v_tools.checking.contents import SIDE, Contents

FORMAT = 2
_MOST_ROWS = 40
_MOST_FILES = 1000


def write_report(
    outputs: Outputs,
    name: str,
    found: Contents,
    said: Sequence[logging.LogRecord],
    problems: Sequence[Section],
    alike: Sequence[str],
) -> dict[str, Any]:
    sizes = sorted({x.size for own in found.seen.values() for x in own}, key=lambda x: x[0] * x[1])
    unread = [str(path) for record in said for path in getattr(record, "unread", ())]
    result = {
        "format": FORMAT,
        "task": found.task,
        "images": {split: len(own) for split, own in found.seen.items()},
        "smallest": sizes[0] if sizes else None,
        "largest": sizes[-1] if sizes else None,
        "classes": list(found.classes),
        "unit": found.unit,
        "counts": dict(found.counts),
        "notes": [record.getMessage() for record in said],
        "warnings": [x.getMessage() for x in said if x.levelno >= logging.WARNING],
        "unread": unread[:_MOST_FILES],
        "look_alikes": list(alike),
        "problems": [{"heading": heading, "cases": list(cases)} for heading, cases in problems],
    }
    rows = _rows(found)
    more = f"\n... and {len(rows) - _MOST_ROWS} more" if len(rows) > _MOST_ROWS else ""
    spread = " to ".join(dict.fromkeys(f"{w}x{h}" for w, h in sizes[:1] + sizes[-1:]))
    log.info(f"\n{as_table(rows[:_MOST_ROWS])}{more}\n\nThe images are {spread or 'unreadable'}.")

    sheet: dict[str, list[dict[str, str]]] = {}
    for split, examples in found.examples.items():
        for caption, draw in examples:
            with suppress(InputError):  # it is among the problems
                shown = {"caption": caption, "src": inline_image(draw(), SIDE)}
                sheet.setdefault(split, []).append(shown)
    values = {"name": name, "c": result, "rows": rows, "sheet": sheet, "legend": found.legend}
    with outputs as folder:
        folder.write("check.json", json.dumps(result, indent=2, ensure_ascii=False) + "\n")
        folder.write("check.html", render("qd4v_tools.checking", "check", **values))
    log.info(f"The labels are drawn in {folder.path / 'check.html'}.")
    return result


def _rows(found: Contents) -> list[list[str]]:
    splits = list(found.counts or found.seen)
    rows = [[found.task, *splits], ["images", *(f"{len(found.seen.get(x, ())):,}" for x in splits)]]
    totals = {split: max(1, sum(counts)) for split, counts in found.counts.items()}

    def cell(split: str, index: int) -> str:
        count = found.counts[split][index]
        return f"{count / totals[split]:.2%}" if found.unit == "pixels" and count else f"{count:,}"

    for index, name in enumerate(found.classes):
        rows.append([name, *(cell(split, index) for split in splits)])
    return rows
