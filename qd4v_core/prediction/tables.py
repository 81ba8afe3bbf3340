"""Reads back ``qd4v predict``'s CSV files, and writes the groups of a video's frames."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from qd4v_core.reporting.reports import as_csv

_GROUPS_HEADER = ("image", "group", "seconds")


def header_of(path: Path) -> list[Any]:
    return next(_rows(path), [])


def rows_of(path: Path) -> Iterator[tuple[str, list[Any]]]:
    """Each image's name and its other cells, which `as_csv` writes again as they were."""
    rows = _rows(path)
    next(rows, None)
    for name, *cells in rows:
        yield name, cells


def _rows(path: Path) -> Iterator[list[Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.reader(file):
            yield [_value(cell) for cell in row]


def _value(cell: str) -> str | float:
    if cell.startswith("-"):  # text would have an apostrophe before it
        return float(cell)
    is_marked = cell.startswith("'") and as_csv([[cell[1:]]]) == as_csv([[cell]])
    return cell[1:] if is_marked else cell


def groups_table(rows: Iterable[tuple[str, list[Any]]]) -> Iterator[str]:
    """From each frame's path, with its video's name and its time."""
    for row in chain([_GROUPS_HEADER], ((name, *cells) for name, cells in rows)):
        yield as_csv([row])
