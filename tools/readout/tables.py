"""CSV files of file names with labels or numbers, as spreadsheets write them."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path

from qd4v_pretrain.errors import InputError, did_you_mean, report_problems, some
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.files import PICTURES, is_hidden, subfolders
from qd4v_pretrain.reading.finder import Finder
from qd4v_pretrain.reading.texts import read_text
from qd4v_pretrain.reading.words import split_in, split_named
from qd4v_tools.readout.data import Data, Picture

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_CLASS_COLUMNS = ("label", "class", "category", "labels", "class_id", "category_id", "target")
_SHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def find_tables(root: Path) -> list[Path]:
    """``labels.csv``, or else the files named after splits, or else the only one.

    Beside split folders of classes, a table with any other name is taken for notes.
    """
    found = [
        path
        for path in sorted(root.iterdir())
        if path.suffix.lower() in (".csv", ".tsv")
        and path.is_file()
        and not (is_hidden(path.name) or path.name.startswith("predictions"))
    ]
    if not found and not subfolders(root)[1:]:
        found = [x for x in sorted(root.iterdir()) if x.suffix in _SHEETS and not is_hidden(x.name)]
    plain = [x for x in found if x.stem == "labels"] or [x for x in found if split_named(x.stem)]
    if plain or not found:
        return plain
    if sum(path.is_dir() for path in (root / "train").glob("[!.]*")) > 1:
        log.info(f"Reading class folders. To read {found[0]} in their place, pass it as --data.")
        return []
    by_split = [path for path in found if split_in(path.stem)]
    if not by_split and len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} could both be the labels. Pass one as --data.")
    return by_split or found


def read_tables(paths: Sequence[Path], columns: Sequence[str], task: str) -> Data:
    """`columns` are those to predict: left empty, one such as ``label``, or else all."""
    finder, names = Finder(paths[0].parent), list(columns)
    rows: list[tuple[Picture, list[str], str]] = []
    for path in paths:
        header, lines, key = _read_table(path, finder)
        split_at = next((i for i, name in enumerate(header) if name.lower() == "split"), None)
        others = [x for i, x in enumerate(header) if x and i not in (key, split_at)]
        names = names or [x for x in others if x.lower() in _CLASS_COLUMNS][:1] or others
        if not names:
            raise InputError(f"{path} has only file names. Add a column of labels or numbers.")
        for name in names:
            if header.count(name) != 1:
                hint = did_you_mean(name, set(header) - {name})
                raise InputError(f"{path} must have one column '{name}'.{hint}")
        wanted = [header.index(name) for name in names]
        for cells in lines:
            split = (
                split_in(path.stem) or "train" if split_at is None else split_named(cells[split_at])
            )
            if split is None:
                finder.problems.append(
                    f"{cells[key]}: '{cells[split_at or 0]}' is not train, val or test"
                )
            elif file := finder(cells[key], split):
                rows.append((Picture(cells[key], file), [cells[index] for index in wanted], split))
        report_problems(f"{path} has rows that cannot be used. Correct or remove:", finder.problems)
        finder.problems = []

    labelled = [row for row in rows if any(cell.lower() not in _MISSING for cell in row[1])]
    if not labelled:
        raise InputError(f"{paths[0]} has no values under {', '.join(names)}. Fill some in.")
    if len(labelled) < len(rows):
        log.warning(f"Left out {len(rows) - len(labelled)} rows that have no label.")
    if task == "auto":
        task = _guess_task(paths[0], names, [cells for _, cells, _ in labelled])
    log.info(f"Reading {some(names, 5)} from {', '.join(map(str, paths))}.")
    if task == "regression":
        _require_decimal_commas(paths[0], [cell for _, cells, _ in labelled for cell in cells])
        values = (
            (x, [_number(paths[0], x, cell) for cell in cells], s) for x, cells, s in labelled
        )
        return _once_each(paths[0], Data.of_numbers(names, values))
    if len(names) > 1:
        raise InputError(
            f"{paths[0]} has text and several columns, {', '.join(names)}. Name those to predict, "
            f"as in --cfg-options targets=[{names[0]}]."
        )
    return _once_each(
        paths[0], Data.of_classes((x, cells[0], split) for x, cells, split in labelled)
    )


def _once_each(path: Path, data: Data) -> Data:
    """A table of boxes, or of several classes for a picture, must not pass for one of labels."""
    first: dict[object, bytes] = {}
    problems = [
        picture.name
        for picture, target in zip(data.pictures, data.targets, strict=True)
        if first.setdefault(picture.source, target.tobytes()) != target.tobytes()
    ]
    report_problems(f"{path} gives these more than one label. Keep one row of each:", problems)
    return data


def _read_table(path: Path, finder: Finder) -> tuple[list[str], list[list[str]], int]:
    """The header, the rows, and which column names pictures.

    The rows start with the first that names one. The header is the row before, so a title above it
    does no harm, and the delimiter is the one that makes the most rows as wide as the header.
    """
    if path.suffix.lower() in _SHEETS:
        raise InputError(f"{path} is a spreadsheet's own file. Save it as CSV.")
    text, tables = read_text(path), []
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
        raise InputError(f"No row of {path} names a picture below {finder.root}. Check the names.")
    _, lines, first = max(tables, key=lambda table: table[0])
    # A row of the header's shape that names a missing file must not be taken for the header.
    while first and any(x.lower().endswith(PICTURES) for x in lines[first - 1]):
        first -= 1
    header = lines[first - 1] if first else [f"column {i + 1}" for i in range(len(lines[0]))]
    if wide := next((x for x in lines[first:] if any(x[len(header) :])), None):
        raise InputError(
            f"{path}: the row of {wide[0]} has more cells than the header. Put quotes around "
            "cells that hold the delimiter."
        )
    rows = [cells + [""] * (len(header) - len(cells)) for cells in lines[first:]]
    key = max(range(len(header)), key=lambda i: len({x[i] for x in rows if finder.knows(x[i])}))
    return header, rows, key


def _guess_task(path: Path, names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [cell for row in rows for cell in row if cell.lower() not in _MISSING]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    fractions = any(_NUMBER.fullmatch(cell) and not cell.isdecimal() for cell in cells)
    if numbers <= (0.5 if fractions else 0.9) * len(cells):  # else a word is a slip among numbers
        return "classification"
    whole = len(names) == 1 and all(cell.isdecimal() for cell in cells)
    task = "classification" if whole and names[0].lower() in _CLASS_COLUMNS else "regression"
    if whole:
        log.info(f"{path}: taking '{names[0]}' for {task}. The setting `task` overrides that.")
    return task


def _require_decimal_commas(path: Path, cells: Sequence[str]) -> None:
    commas = [cell for cell in cells if "," in cell]
    if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(
            f"{path}: the comma in '{commas[0]}' could mark thousands or decimals. Save the "
            "numbers with a decimal point, and without thousands."
        )


def _number(path: Path, picture: Picture, cell: str) -> float:
    if cell.lower() in _MISSING:
        return math.nan
    if not _NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
        raise InputError(
            f"{path}: '{cell}' in the row of {picture.name} is not a number. Correct it, or set "
            "task=classification or targets=[...]."
        )
    return value
