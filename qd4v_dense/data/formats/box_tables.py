"""Reads a CSV file with a row for each box."""

import re
from collections.abc import Collection
from pathlib import Path

from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.labels.box_columns import CLASS_TITLES, BoxColumns, find_box_columns, plain
from qd4v_core.data.labels.tables import MISSING, NUMBER, Table, read_table
from qd4v_core.errors import InputError, some
from qd4v_core.progress import log
from qd4v_dense.data.boxes import shapes
from qd4v_dense.data.boxes.read_as import EITHER, for_detector
from qd4v_dense.data.boxes.records import UNNAMED, Box, class_name, parsing, stated_size
from qd4v_dense.data.formats.documents import Entry

_WORDS = {
    "corners": "left, top, right and bottom",
    "size": "left, top, width and height",
    "centre": "the centre's x and y, width and height",
}


def parse(path: Path, finder: Finder, coordinates: str = "auto") -> list[Entry]:
    table = read_table(path, finder)
    columns, class_at = _columns(path, table)
    may_be_centre = columns.form == "unstated"
    if may_be_centre:
        columns = columns._replace(form="centre" if coordinates == "centre" else "size")
    taken = {table.key, *columns.at}
    size_at = [_titled(table, f"(image|img)?{side}", taken) for side in ("width", "height")]
    angle_at = _titled(table, "angle|rotation", taken)
    entries: dict[tuple[str, str | None], Entry] = {}
    for row in table.rows:
        name = row[table.key]
        with parsing(path, f"Correct the row of {name}"):
            if angle_at is not None and _number(row[angle_at] or "0"):
                raise ValueError("a box is rotated, and tools disagree on how: use COCO's polygons")
            width, height = (0 if at is None else _number(row[at] or "0") for at in size_at)
            new = Entry(name, stated_size(width, height), [], table.split_of(row), finished=True)
            entry = entries.setdefault((name, new.split), new)
            cells = [row[at] for at in columns.at]
            if not all(cell.strip("[]").lower() in MISSING for cell in cells):  # else background
                label = UNNAMED if class_at is None else class_name(row[class_at])
                entry.boxes.append(_box(label, columns.form, cells))
    corners = [x for entry in entries.values() for box in entry.boxes for x in box.corners]
    # Taken for a corner, a centre puts the box's end up to half an image further.
    most = 1.6 if may_be_centre else 1.1
    relative = max(corners, default=2) <= most and any(value % 1 for value in corners)
    titles = some([table.header[at] for at in columns.at])
    if may_be_centre and coordinates not in ("corner", "centre", EITHER) and relative:
        raise InputError(
            f"{path}: {titles} are fractions of the image's size, and x and y could be a box's "
            f"top left corner or its centre. Pass {for_detector('coordinates', 'corner')}, or the "
            "same with `centre`. Or call the columns xmin, ymin, w, h or x_center, y_center, w, h."
        )
    log.info(
        f"{path}: taking {titles} for "
        f"{_WORDS[columns.form]}, {'as fractions of the size' if relative else 'in pixels'}."
    )
    return [entry._replace(relative=relative) for entry in entries.values()]


def _columns(path: Path, table: Table) -> tuple[BoxColumns, int | None]:
    if table.header[0] == "column 1" and len(table.header) == 6 and table.key == 0:
        return BoxColumns("corners", (1, 2, 3, 4)), 5  # as keras-retinanet defines it
    if (columns := find_box_columns(table.header)) is None:
        raise InputError(f"{path} has no columns of boxes. Call them xmin, ymin, xmax and ymax.")
    taken = {table.key, table.split_at, *columns.at}
    titled = (_titled(table, pattern, taken) for pattern in CLASS_TITLES)
    if (class_at := next((at for at in titled if at is not None), None)) is None:
        others = [title for at, title in enumerate(table.header) if title and at not in taken]
        message = f"{path} has no column called class or label, so every box is an '{UNNAMED}'."
        if others:
            log.warning(f"{message} Not used: {some(others)}.")
        else:
            log.info(message)
    return columns, class_at


def _titled(table: Table, pattern: str, taken: Collection[int | None]) -> int | None:
    fitting = (at for at, title in enumerate(table.header) if re.fullmatch(pattern, plain(title)))
    return next((at for at in fitting if at not in taken), None)


def _number(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in '{cell}' could mark thousands or decimals")
    if not NUMBER.fullmatch(cell):
        raise ValueError(f"'{cell}' is not a number")
    return float(cell.replace(",", "."))


def _box(name: str, form: str, cells: list[str]) -> Box:
    if len(cells) == 1:
        cells = re.split(r"[\s,;]+", cells[0].strip("[]() "))
    if len(cells) != 4:
        raise ValueError("a bbox does not hold four numbers")
    x, y, a, b = map(_number, cells)
    if form == "centre":
        x, y = x - a / 2, y - b / 2
    corners = (x, y, a, b) if form == "corners" else shapes.spanning(x, y, a, b)
    return shapes.rectangle(name, corners)
