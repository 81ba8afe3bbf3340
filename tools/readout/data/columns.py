"""From a table's columns, or a labelling tool's tags, to the classes or numbers to predict."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from qd4v_core.data.finding.words import is_unlabelled
from qd4v_core.data.labels.box_columns import CLASS_TITLES, find_box_columns, plain
from qd4v_core.data.labels.tables import MISSING, NUMBER
from qd4v_core.data.splits import leave_out
from qd4v_core.errors import InputError, NoLabelsError, did_you_mean, report_problems, some
from qd4v_core.progress import log
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.tables import Rows

_CLASS_COLUMNS = ("label", "class", "category", "labels", "class_id", "category_id", "target")
_OF_EITHER_TASK = ("label", "labels", "target")
_FEW_CLASSES = 20
_ONE_HOT = "_classes.csv"  # Roboflow's name for a table with a column for each class
_SEVERAL_NUMBERS = re.compile(r"\d(?:\.\d+)?(?:,? +-?\d+(?:\.\d+)?){3}")
# A number with thousands marked, a currency or a unit.
_QUANTITY = re.compile(
    r"[-+~<>]?[$€£¥]? ?[-+]?\d[\d.,'\s]*(?:[%°$€£¥\"']|[^\W\d_]{1,6})?[\w/²³]{0,3}"
)


def of_rows(found: Rows, columns: Sequence[str], task: str) -> Data:
    """`columns` are those to predict: left empty, one such as ``label``, or else all."""
    path, titles = next(iter(found.titles.items()))
    if not columns and task != "regression":
        has_class = any(re.fullmatch("|".join(CLASS_TITLES), plain(x)) for x in titles)
        if has_class and find_box_columns(titles):
            raise NoLabelsError(
                f"{path} is a CSV file of boxes, which train-det reads. To predict its columns "
                "from whole images, name them, as in --cfg-options targets=[class]."
            )
        if (classes := _one_hot(found, path)) is not None:
            return _once_each(path, classes)
    names = list(columns) or [x for x in titles if x.lower() in _CLASS_COLUMNS][:1] or titles
    if not names:
        raise InputError(f"{path} has only file names. Add a column of labels or numbers.")
    for source, own in found.titles.items():
        for name in names:
            if own.count(name) != 1:
                hint = did_you_mean(name, set(own) - {name})
                raise InputError(f"{source} must have one column '{name}'.{hint}")

    rows = [(image, [cells[x] for x in names], split) for image, split, cells in found.rows]
    labelled = [row for row in rows if any(cell.lower() not in MISSING for cell in row[1])]
    if not labelled:
        raise InputError(f"{path} has no values under {', '.join(names)}. Fill some in.")
    if len(labelled) < len(rows):
        log.warning(f"Left out {len(rows) - len(labelled)} rows that have no label.")
    if task == "auto":
        _require_single_values(path, labelled)
        task = _guess_task(path, names, [cells for _, cells, _ in labelled])
    log.info(f"Reading {some(names, 5)} from {', '.join(map(str, found.titles))}.")
    if task == "regression":
        _require_decimal_commas(path, [cell for _, cells, _ in labelled for cell in cells])
        values = ((x, [_number(path, x, cell) for cell in cells], s) for x, cells, s in labelled)
        return _once_each(path, Data.of_numbers(names, values))
    if len(names) > 1:
        raise InputError(
            f"{path} has text and several columns, {', '.join(names)}. Name those to predict, "
            f"as in --cfg-options targets=[{names[0]}]."
        )
    return _once_each(path, Data.of_classes((x, cells[0], split) for x, cells, split in labelled))


def _one_hot(found: Rows, path: Path) -> Data | None:
    """A column of 0 or 1 for each class. Under any name but Roboflow's, each row must have one."""
    flags = {cell: _flag(cell) for row in found.rows for cell in row.cells.values()}
    if None in flags.values():
        return None
    ticked = [[x for x, cell in row.cells.items() if flags[cell]] for row in found.rows]
    one_each = len(found.titles[path]) > 1 and all(len(own) == 1 for own in ticked)
    if not (one_each or path.name.lower() == _ONE_HOT):
        return None
    log.info(f"Reading a column for each class from {', '.join(map(str, found.titles))}.")
    remedy = "or set task=regression to predict each column as a number"
    images, splits = [row.image for row in found.rows], [row.split for row in found.rows]
    return of_tags(zip(images, ticked, splits, strict=True), path, remedy)


def _flag(cell: str) -> bool | None:
    """People who tick classes in a spreadsheet leave the other cells empty."""
    if NUMBER.fullmatch(cell):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return {"": False, "false": False, "true": True}.get(cell.lower())


def of_tags(
    rows: Iterable[tuple[ImageRef, Sequence[str], str]], where: Path, remedy: str = ""
) -> Data:
    """From the classes that are ticked for each image, of which it may have one."""
    listed = [(x, [tag for tag in tags if not is_unlabelled(tag)], s) for x, tags, s in rows]
    several = [f"{x.name}: {', '.join(tags)}" for x, tags, _ in listed if len(set(tags)) > 1]
    advice = f"Keep one, {remedy}" if remedy else "Keep one"
    report_problems(f"{where} gives these more than one class. {advice}:", several)
    leave_out([Path(x.name) for x, tags, _ in listed if not tags], "no class")
    return Data.of_classes((x, tags[0], split) for x, tags, split in listed if tags)


def _once_each(path: Path, data: Data) -> Data:
    """A table of boxes, or of several classes for an image, must not pass for one of labels."""
    first: dict[object, bytes] = {}
    problems = [
        image.name
        for image, target in zip(data.images, data.targets, strict=True)
        if first.setdefault(image.source, target.tobytes()) != target.tobytes()
    ]
    report_problems(f"{path} gives these more than one label. Keep one row of each:", problems)
    return data


def _guess_task(path: Path, names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [cell for row in rows for cell in row if cell.lower() not in MISSING]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    fractions = any(NUMBER.fullmatch(cell) and not cell.isdecimal() for cell in cells)
    if _are_quantities(cells):  # so that the first which is no plain number is named
        return "regression"
    if numbers <= (0.5 if fractions else 0.9) * len(cells):  # else a word is a slip among numbers
        return "classification"
    whole = len(names) == 1 and all(cell.isdecimal() for cell in cells)
    task = "classification" if whole and names[0].lower() in _CLASS_COLUMNS else "regression"
    if task == "classification" and names[0].lower() in _OF_EITHER_TASK:
        _require_class_numbers(path, names[0], {int(cell) for cell in cells})
    if whole:
        log.info(f"{path}: taking '{names[0]}' for {task}. The setting `task` overrides that.")
    return task


def _require_class_numbers(path: Path, name: str, values: set[int]) -> None:
    """Many classes are numbered from 0 or 1, with few gaps. Ages and prices are not."""
    if len(values) > _FEW_CLASSES and (min(values) > 1 or max(values) > 2 * len(values)):
        raise InputError(
            f"{path}: '{name}' has {len(values)} whole numbers from {min(values)} to "
            f"{max(values)}, which may be amounts or classes. Pass --cfg-options task=regression "
            "or --cfg-options task=classification."
        )


def _require_single_values(path: Path, rows: Sequence[tuple[ImageRef, list[str], str]]) -> None:
    """A cell such as ``cat 5 4 40 30`` holds an object, and would become a class of its own."""
    for image, cells, _ in rows[:100]:
        if cell := next((x for x in cells if _SEVERAL_NUMBERS.search(x)), None):
            raise InputError(
                f"{path}: '{cell:.40}' in the row of {image.name} holds several numbers, as a "
                "box does. Give each a column of its own. For ImageNet, pass imagenet=DIR."
            )


def _are_quantities(cells: Sequence[str]) -> bool:
    """Such as ``1,210.50`` or ``1.5 kg``. Classes such as ``2 euro`` are whole, and recur."""
    quantities = [cell for cell in cells if NUMBER.fullmatch(cell) or _QUANTITY.fullmatch(cell)]
    if all(map(NUMBER.fullmatch, quantities)) or 2 * len(quantities) <= len(cells):
        return False
    return any(re.search(r"\d[.,]\d", x) for x in quantities) or 2 * len(set(cells)) > len(cells)


def _require_decimal_commas(path: Path, cells: Sequence[str]) -> None:
    commas = [cell for cell in cells if "," in cell]
    if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(
            f"{path}: the comma in '{commas[0]}' could mark thousands or decimals. Save the "
            "numbers with a decimal point, and without thousands."
        )


def _number(path: Path, image: ImageRef, cell: str) -> float:
    if cell.lower() in MISSING:
        return math.nan
    if not NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
        raise InputError(
            f"{path}: '{cell}' in the row of {image.name} is not a number. Write it without "
            "a unit or a mark for thousands, or set task=classification or targets=[...]."
        )
    return value
