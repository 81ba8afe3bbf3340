"""CSV files with a row for each image or object, as spreadsheets and other tools write them."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.decoding.texts import read_text
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.words import split_named
from qd4v_core.data.labels.formats import SHEETS
from qd4v_core.errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SPLIT_COLUMNS = ("split", "subset", "set", "partition", "phase", "usage", "dataset")


class Table(NamedTuple):
    """`key` is the column that names images, and `split_at` the one that gives their splits."""

    header: list[str]
    rows: list[list[str]]
    key: int
    split_at: int | None

    def split_of(self, row: list[str]) -> str | None:
        """None without such a column. A cell that names no split is a ValueError."""
        if self.split_at is None:
            return None
        if (split := split_named(row[self.split_at])) is None:
            raise ValueError(f"{row[self.key]}: '{row[self.split_at]}' is not train, val or test")
        return split


def read_table(path: Path, finder: Finder) -> Table:
    """The rows start with the first that names an image. The header is the row before, so a title
    above it does no harm, and the delimiter is the one that makes the most rows as wide as it.
    """
    if path.suffix.lower() in SHEETS:
        raise InputError(f"{path} is a spreadsheet's own file. Save it as CSV.")
    text = read_text(path)
    tables = []
    for delimiter in "\t;,":
        try:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            lines = [[x.strip() for x in cells] for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise InputError(f"{path} cannot be read ({error}). Save it again as CSV.") from None
        first = next((i for i, cells in enumerate(lines) if any(map(finder.knows, cells))), None)
        if first is not None:
            width = len(lines[max(0, first - 1)])
            tables.append(((width > 1, sum(len(x) == width for x in lines[first:])), lines, first))
    if not tables:
        raise InputError(f"No row of {path} names an image below {finder.root}. Check the names.")
    _, lines, first = max(tables, key=lambda table: table[0])
    # A header may have an image's name without its extension, as ``image`` above ``a/image.png``.
    if first + 1 < len(lines) and _has_file(lines[first + 1]) and not _has_file(lines[first]):
        first += 0 if NUMBER.fullmatch(lines[first][0]) else 1
    # A row of the header's shape that names a missing file must not be taken for the header.
    while first and (_has_file(lines[first - 1]) or _is_one_more_row(lines, first - 1)):
        first -= 1
    header = _header(lines[:first]) or [f"column {i + 1}" for i in range(len(lines[0]))]
    if wide := next((x for x in lines[first:] if any(x[len(header) :])), None):
        raise InputError(
            f"{path}: the row of {wide[0]} has more cells than the header. Put quotes around "
            "cells that hold the delimiter."
        )
    rows = [cells + [""] * (len(header) - len(cells)) for cells in lines[first:]]

    def images_named(index: int) -> tuple[bool, int]:
        names = {row[index] for row in rows if finder.knows(row[index])}
        return _has_file(list(names)), len(names)  # a box's corner may be an image's number

    key = max(range(len(header)), key=images_named)
    return Table(header, rows, key, _split_column(header, rows))


def _header(above: list[list[str]]) -> list[str]:
    """The last row, unless it is one of units, which leaves cells empty below a full one."""
    if len(above) > 1:
        titles, units = above[-2:]
        if len(titles) == len(units) and all(titles) and not all(units):
            return titles
    return above[-1] if above else []


def _is_one_more_row(lines: list[list[str]], at: int) -> bool:
    """It has numbers where the next has, below a full row that has none."""
    above, own, below = ([bool(NUMBER.fullmatch(x)) for x in lines[at + i]] for i in (-1, 0, 1))
    return (
        at > 0 and any(own) and own == below and above == [False] * len(own) and all(lines[at - 1])
    )


def _has_file(cells: list[str]) -> bool:
    return any(cell.lower().endswith(IMAGES) for cell in cells)


def _split_column(header: list[str], rows: list[list[str]]) -> int | None:
    """``split``, or one such as ``subset`` that holds nothing but the names of splits."""
    titles = [title.lower() for title in header]
    if "split" in titles:
        return titles.index("split")
    named = (index for index, title in enumerate(titles) if title in _SPLIT_COLUMNS)
    return next((i for i in named if all(split_named(row[i]) for row in rows)), None)
