"""CSV files of file names with classes or numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.core.errors import InputError, NoLabelsError, did_you_mean, report_problems, some
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.data.finding.files import IMAGES, is_hidden, subfolders
from qd4v_pretrain.data.finding.finder import Finder
from qd4v_pretrain.data.finding.tree import Tree
from qd4v_pretrain.data.finding.words import (
    CLASS_LISTS,
    SPLIT_FILES,
    is_unlabelled,
    split_in,
    split_named,
)
from qd4v_pretrain.data.labels.box_columns import CLASS_TITLES, find_box_columns, plain
from qd4v_pretrain.data.labels.formats import SHEETS
from qd4v_pretrain.data.labels.tables import MISSING, NUMBER, read_table
from qd4v_pretrain.data.lists import find_lists
from qd4v_pretrain.data.splits import assign_splits, leave_out, settle
from qd4v_tools.readout.data.dataset import Data, ImageRef

_CLASS_COLUMNS = ("label", "class", "category", "labels", "class_id", "category_id", "target")
_ONE_HOT = "_classes.csv"  # Roboflow's name for a table with a column for each class
_SEVERAL_NUMBERS = re.compile(r"\d(?:\.\d+)?(?:,? +-?\d+(?:\.\d+)?){3}")
# A number with thousands marked, a currency or a unit.
_QUANTITY = re.compile(
    r"[-+~<>]?[$€£¥]? ?[-+]?\d[\d.,'\s]*(?:[%°$€£¥\"']|[^\W\d_]{1,6})?[\w/²³]{0,3}"
)


class Row(NamedTuple):
    """`cells` are by the title of their column, less those of the image and its split."""

    image: ImageRef
    split: str
    cells: dict[str, str]


class Rows(NamedTuple):
    """Those of all files, and each file's titles."""

    rows: list[Row]
    titles: dict[Path, list[str]]


def find_tables(tree: Tree, root: Path) -> list[Path]:
    """``labels.csv``, or else the files named after splits, or else the only one. Failing those in
    `root`, the tables in its folders.

    Beside split folders of classes, a table with any other name is taken for notes.
    """
    ours = {file.path for file in tree.in_format("table", "csv")}
    found = [
        path
        for path, _ in tree.files(".csv", ".tsv")
        if path.parent == root
        and not path.name.startswith("predictions")
        and (path in ours or not _is_for_others(tree, path))
    ]
    if not found and not subfolders(root)[1:]:
        found = [x for x in sorted(root.iterdir()) if x.suffix in SHEETS and not is_hidden(x.name)]
    usual = [x for x in found if x.stem == "labels"] or [x for x in found if split_named(x.stem)]
    if usual:
        return usual
    if sum(path.is_dir() for path in (root / "train").glob("[!.]*")) > 1 and found:
        log.info(f"Reading class folders. To read {found[0]} in their place, pass it as --data.")
        return []
    if not found:
        return _in_folders(tree)
    by_split = [path for path in found if split_in(path.stem)]
    if not by_split and len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} could both be the labels. Pass one as --data.")
    return by_split or found


def _is_for_others(tree: Tree, path: Path) -> bool:
    """A list of classes, a foreign format, or a table of nothing but splits."""
    if re.fullmatch(SPLIT_FILES, path.name, re.I):
        return len(read_table(path, Finder(tree.root, tree.files(*IMAGES))).header) <= 2
    foreign = any(file.path == path for file in tree.label_files)
    return foreign or bool(re.fullmatch(CLASS_LISTS, path.name, re.I))


def _in_folders(tree: Tree) -> list[Path]:
    """One in each split's folder, beside its images, or those in a folder of labels."""
    holders = {file.path.parent for file in tree.files(*IMAGES)}
    found = [
        file
        for file in tree.in_format("table")
        if file.place.home == file.path.parent
        and (file.place.role or file.place.split)
        and {file.path.parent, file.path.parent / "images", file.path.parent.parent / "images"}
        & holders
    ]
    splits = [split_in(path.stem) or place.split for path, place in found]
    return [file.path for file in found] if len(set(splits)) == len(splits) else []


def read_rows(tree: Tree, paths: Sequence[Path], alone: bool = False) -> Rows:
    """A split column comes first, then the file's name, then lists, and then folders.

    A file that the user named, `alone`, is all train unless it has a train split.
    """
    finder = Finder(tree.root, tree.files(*IMAGES))
    places = {file.path: file.place for file in tree.files(".csv", ".tsv")}
    found: list[tuple[ImageRef, str | None, dict[str, str]]] = []
    titles, around = {}, {}
    for path in paths:
        table, folder = read_table(path, finder), places[path].split if path in places else None
        kept = [i for i, x in enumerate(table.header) if x and i not in (table.key, table.split_at)]
        titles[path] = [table.header[index] for index in kept]
        for cells in table.rows:
            try:
                split = table.split_of(cells) or split_in(path.stem)
            except ValueError as error:
                finder.problems.append(str(error))
                continue
            if file := finder(cells[table.key], split or folder, path.parent):
                own = {table.header[index]: cells[index] for index in kept}
                found.append((ImageRef(cells[table.key], file), split, own))
                around[file] = finder.files[file].place.split or folder
        report_problems(f"{path} has rows that cannot be used. Correct or remove:", finder.problems)
        finder.problems = []

    splits: dict[Path, str] = {}
    if not all(split for _, split, _ in found):
        images = [x.in_split(around.get(x.path, x.place.split)) for x in finder.files.values()]
        assigned = assign_splits(tree.root, images, find_lists(tree))
        splits = settle({x: own for x, own in assigned.items() if x in around}, keep_loose=True)
        if alone and "train" not in splits.values():
            splits = dict.fromkeys(around, "train")
    if not alone:
        leave_out([x.path for x in tree.images() if x.path not in around], "no row in a table")
    divided = ((x, split or splits.get(Path(str(x.source))), own) for x, split, own in found)
    return Rows([Row(x, split, own) for x, split, own in divided if split], titles)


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
    heading = f"{where} gives these more than one class. Keep one{', ' * bool(remedy)}{remedy}:"
    report_problems(heading, several)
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
    if whole:
        log.info(f"{path}: taking '{names[0]}' for {task}. The setting `task` overrides that.")
    return task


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
