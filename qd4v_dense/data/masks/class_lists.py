"""Files that name a segmentation data set's classes, and perhaps give their values or colours."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_core.data import limits
from qd4v_core.data.decoding.texts import read_json, read_lines
from qd4v_core.data.finding.files import tidy_name
from qd4v_core.data.finding.nearest import Nearest
from qd4v_core.data.finding.results import is_prelabel
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import CLASS_LISTS
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.records import NO_LABEL, NO_OBJECT
from qd4v_dense.data.masks.files import IGNORE, read_mask
from qd4v_dense.data.masks.polygons import BACKGROUND, class_of
from qd4v_dense.data.masks.values import NO_DATA, VOC_VOID, Value, code_of, value_of

_GAP = r"[\s,;:=]+"
_MARK = r" *[,;:=\t][\s,;:=]*"  # after a name a space is not enough: it may be "class 1"
_RGB = r"[(\[]?(?P<rgb>\d{1,3}[\s,;]+\d{1,3}[\s,;]+\d{1,3})[)\]]?"
_HEX = r"(?P<hex>#[0-9a-fA-F]{6})"
_NUMBER = r"(?P<number>-?\d{1,5})"
_NAME = r"(?P<name>.*?[^\s,;:=])"
_FORMS = [
    re.compile(form)
    for form in (
        rf"\d+{_GAP}(?=\D){_NAME}{_GAP}(?:{_RGB}|{_HEX})",
        rf"{_NAME}{_GAP}(?:{_RGB}|{_HEX})(?::.*)?",
        rf"(?:{_RGB}|{_HEX}){_GAP}{_NAME}",
        rf"{_NUMBER}{_GAP}{_NAME}",
        rf"{_NAME}{_MARK}{_NUMBER}",
    )
]
_COLUMNS = {
    "name": r"names?|class(es)?|labels?|category|(class|label)[ _]?names?",
    "id": r"(class[ _]?|label[ _]?|pixel[ _]?)?(id|index|value)",
    "hex": r"hex|colou?r",
    **{colour[0]: f"{colour[0]}|{colour}" for colour in ("red", "green", "blue")},
}
_LONGEST = 200
_BLANKS = (IGNORE, NO_DATA, VOC_VOID)


class ClassList(NamedTuple):
    source: object
    names: list[str]
    values: list[Value] | None = None


def find_class_list(tree: Tree, folders: Collection[Path] = ()) -> ClassList | None:
    """The one for all masks or those in `folders`, or for shapes. Several must agree."""
    nearest = Nearest(files := list_files(tree))
    folders = folders or {file.path.parent for file in tree.sides.masks} or {tree.root}
    meant = {path for folder in folders for path in nearest.to(folder)}
    lists = [read_class_list(path) for path in files if path in meant]
    if rivals := find_rivals(lists):
        raise InputError(
            f"{rivals[0].source} and {rivals[1].source} disagree about the classes. Pass the right "
            "one as --classes, or remove the other."
        )
    return lists[0] if lists else None


def list_files(tree: Tree) -> list[Path]:
    labels = {file.path for file in tree.label_files}  # as a _classes.csv of images is
    return [path for path in tree.named(CLASS_LISTS) if path not in labels]


def find_rivals(lists: Iterable[ClassList]) -> tuple[ClassList, ClassList] | None:
    listed = list(lists)
    return next(((listed[0], x) for x in listed[1:] if not _agree(listed[0], x)), None)


def _agree(a: ClassList, b: ClassList) -> bool:
    """A list of colours may have its own order, and any list may leave the background out."""
    ours, theirs = (dict(zip(x.names, x.values or x.names, strict=True)) for x in (a, b))
    for own in (ours, theirs):
        for name in (NO_LABEL, NO_OBJECT, BACKGROUND):
            own.pop(name, None)
    if ours.keys() != theirs.keys():
        return False
    if a.values is None and b.values is None:
        return list(ours) == list(theirs)
    alike = a.values and b.values and type(a.values[-1]) is type(b.values[-1])
    return not alike or ours == theirs


def read_class_list(path: Path) -> ClassList:
    if path.suffix.lower() == ".json":
        listed = _from_json(path, read_json(path))
    else:
        lines = read_lines(path, limits.SMALL_FILE_MB)
        limits.require_classes(len(lines) // 2, "segmentation", path)  # with room for comments
        lines = [x for x in lines if x.strip(',;"\t') and not re.match(r"#(?![0-9a-fA-F]{6}\b)", x)]
        if any(len(line) > _LONGEST for line in lines):
            raise InputError(f"{path}: a line is too long for a class's name. Write one on each.")
        bare = [line.replace('"', "").rstrip(",;:") for line in lines]
        listed = _from_table(path, lines) or _from_lines(path, bare)
    listed = listed._replace(names=[tidy_name(name) for name in listed.names])
    names = listed.names
    codes = [code_of(value) for value in listed.values or []]
    if not (names and all(names)):
        raise InputError(
            f"{path}: lacks a class's name. Write one on each line, or remove the file."
        )
    for what, items in (("name", names), ("value", codes)):
        if len(set(items)) < len(items):
            twice = next(x for i, x in enumerate(items) if x in items[:i])
            shown = value_of(twice) if isinstance(twice, int) else twice
            raise InputError(f"{path}: two classes have the {what} {shown}. Give each its own.")
    return listed


def _from_table(path: Path, lines: Sequence[str]) -> ClassList | None:
    """If a header, perhaps below a title, says which column is which."""
    for start, delimiter in itertools.product(range(min(5, len(lines))), ",;\t"):
        header, *rows = (next(csv.reader([line], delimiter=delimiter)) for line in lines[start:])
        at = {
            role: index
            for index, title in reversed(list(enumerate(header)))
            for role, pattern in _COLUMNS.items()
            if re.fullmatch(pattern, title.strip(), re.I)
        }
        keys = next((x for x in (("r", "g", "b"), ("hex",), ("id",)) if set(x) <= set(at)), ())
        if "name" in at and keys:
            cells = [dict(zip(header, row, strict=False)) for row in rows]
            table = [{k: row.get(header[i], "").strip() for k, i in at.items()} for row in cells]
            if keys != ("id",):  # masks of numbers take the names in order
                table.sort(key=_id_in)
            written = [[_whole(row[key]) for key in keys] for row in table]
            values = [_value(path, own if len(own) > 1 else own[0]) for own in written]
            return ClassList(path, [row["name"] for row in table], values)
    return None


def _id_in(row: dict[str, str]) -> int:
    number = _whole(row.get("id", ""))
    return number if isinstance(number, int) else 0


def _whole(cell: str) -> int | str:
    """As a spreadsheet may write it, such as ``128.0``. Other text stays as it is."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return cell
    return int(number) if number.is_integer() else cell


def _from_lines(path: Path, lines: Sequence[str]) -> ClassList:
    coloured = [any(form.fullmatch(line) for form in _FORMS[:3]) for line in lines]
    in_colour = 2 * sum(coloured) > len(lines)
    for form in _FORMS[:3] if in_colour else _FORMS[3:]:
        found = [form.fullmatch(line) for line in lines]
        has_header = len(found) > 2 and re.search(r"[,;\t]", lines[0]) and not found[0]
        body = found[1:] if has_header else found
        rows = [match.groupdict() for match in body if match]
        names = [row["name"].strip() for row in rows]
        # "1 euro" and "2 euro" are names.
        if rows and len(rows) == len(body) and len(set(names)) == len(names):
            return ClassList(path, names, [_value(path, _written(row)) for row in rows])
    if in_colour:
        odd = next((line for line, fits in zip(lines, coloured, strict=True) if not fits), lines[0])
        raise InputError(
            f"{path}: `{odd}` is unlike the other lines, or a name recurs. Correct it."
        )
    titled = (
        path.suffix.lower() != ".txt" and lines and re.fullmatch(_COLUMNS["name"], lines[0], re.I)
    )
    return ClassList(path, list(lines[1:] if titled else lines))


def _written(row: dict[str, str]) -> object:
    if row.get("rgb"):
        return [int(x) for x in re.findall(r"\d+", row["rgb"])]
    return row.get("hex") or int(row["number"])


def _from_json(path: Path, listed: object) -> ClassList:
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        return ClassList(path, listed)
    if not isinstance(listed, dict):
        raise InputError(f'{path}: is no list of classes. Write it like {{"sky": 0, "road": 1}}.')
    limits.require_classes(len(listed) - 1, "segmentation", path)
    if all(re.fullmatch(r"-?\d{1,5}", key) and isinstance(x, str) for key, x in listed.items()):
        return ClassList(path, list(listed.values()), [_value(path, int(key)) for key in listed])
    return ClassList(path, list(listed), [_value(path, value) for value in listed.values()])


def _value(path: Path, written: object) -> Value:
    if (code := code_of(written)) is None:
        raise InputError(
            f"{path}: {written!r:.40} is neither a mask value nor a colour. Correct it."
        )
    return value_of(code, as_colour=not isinstance(written, int))


class Legend(NamedTuple):
    """A list that numbers the classes for some masks only, as each of LabelMe's exports has.

    Without `values`, a class's number is its position.
    """

    source: Path
    names: tuple[str, ...]
    values: tuple[Value, ...] | None = None

    def read(self, mask: Path, image: Path, drawn_on: str) -> tuple[np.ndarray, list[str]]:
        """As positions in the names that come with it."""
        stored = read_mask(mask, image, drawn_on)
        count = len(self.names)
        readings: list[tuple[np.ndarray, Sequence[int | None]]] = []
        if self.values is not None:
            in_colour = isinstance(self.values[0], str)
            codes = [code_of(value) for value in self.values]
            readings.append((stored.in_colours() if in_colour else stored.codes, codes))
        if self.values is None or isinstance(self.values[0], str):
            readings.append((stored.codes, range(count)))
        for pixels, listed in readings:
            found, indices = np.unique(pixels, return_inverse=True)
            table = {code: count for code in found.tolist() if code in _BLANKS or code < 0}
            table.update({code: at for at, code in enumerate(listed) if code is not None})
            if table.keys() >= set(found.tolist()):
                positions = np.array([table[code] for code in found.tolist()], np.int32)
                names = [*map(class_of, self.names), NO_LABEL]
                return positions[indices].reshape(pixels.shape), names
        raise InputError(
            f"{mask}: holds values that {self.source} does not name. Correct either, or keep "
            "one list of classes for all masks."
        )


def find_legends(tree: Tree, folders: Collection[Path], alone: bool = True) -> dict[Path, Legend]:
    """By the folder of masks. The list that came with pre-labels is theirs only, unless they are
    `alone` in the data set. Other lists are, if each folder has one above it and these disagree.
    """
    nearest = Nearest(list_files(tree))
    read = cache(read_class_list)
    sources = {folder: nearest.to(folder)[:1] for folder in folders}
    legends = {}
    if not alone or len({tuple(own) for own in sources.values()}) > 1:
        for folder in [x for x, own in sources.items() if own and is_prelabel(own[0])]:
            (source,) = sources.pop(folder)
            _, names, values = read(source)
            legends[folder] = Legend(source, tuple(names), tuple(values) if values else None)
    above = all(own and own[0].parent in (x, *x.parents) for x, own in sources.items())
    if above and len({own[0] for own in sources.values()}) > 1:
        with suppress(InputError):  # which is reported, unless the classes are given another way
            lists = {folder: read(own[0]) for folder, own in sources.items()}
            if all(x.values is None for x in lists.values()) and find_rivals(lists.values()):
                for folder, own in lists.items():
                    named = tuple(name for name in own.names if name != NO_LABEL)
                    legends[folder] = Legend(sources[folder][0], named)
    return legends
