"""Files that name a segmentation data set's classes, and perhaps give their values or colours."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qd4v_dense.masks.values import Value, code_of, value_of
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.reading import limits
from qd4v_pretrain.reading.texts import read_json, read_lines
from qd4v_pretrain.reading.tree import Tree

_FILES = (
    r"(_?classes|class_?(names|dict|map|list)\w*|label_?(map|names)|(label_?|class_?)?colou?rs"
    r"|id2label)\.(txt|csv|tsv|json)|labels\.txt"
)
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
_HEADER = re.compile(r"(names?|class(es)?|labels?|class[ _]?names?)", re.I)
_LONGEST = 200


class ClassList(NamedTuple):
    source: object
    names: list[str]
    values: list[Value] | None = None


def find_class_list(tree: Tree) -> ClassList | None:
    found = tree.named(_FILES)
    return read_class_list(found[0]) if found else None


def read_class_list(path: Path) -> ClassList:
    if path.suffix.lower() == ".json":
        listed = _from_json(path, read_json(path))
    else:
        lines = read_lines(path, limits.SMALL_FILE_MB)
        limits.require_classes(len(lines) // 2, "segmentation", path)  # with room for comments
        lines = [x.replace('"', "") for x in lines if not re.match(r"#(?![0-9a-fA-F]{6}\b)", x)]
        if any(len(line) > _LONGEST for line in lines):
            raise InputError(f"{path}: a line is too long for a class's name. Write one on each.")
        listed = _from_lines(path, lines)
    names, codes = listed.names, [code_of(value) for value in listed.values or []]
    if not names:
        raise InputError(f"{path}: names no classes. Write one on each line, or remove the file.")
    for what, items in (("name", names), ("value", codes)):
        if len(set(items)) < len(items):
            twice = next(x for i, x in enumerate(items) if x in items[:i])
            shown = value_of(twice) if isinstance(twice, int) else twice
            raise InputError(f"{path}: two classes have the {what} {shown}. Give each its own.")
    return listed


def _from_lines(path: Path, lines: Sequence[str]) -> ClassList:
    for form in _FORMS:
        found = [form.fullmatch(line) for line in lines]
        has_header = len(found) > 2 and re.search(r"[,;\t]", lines[0]) and not found[0]
        rows = [match.groupdict() for match in found[bool(has_header) :] if match]
        names = [row["name"].strip() for row in rows]
        # "1 euro" and "2 euro" are names.
        if rows and len(rows) == len(lines) - bool(has_header) and len(set(names)) == len(names):
            return ClassList(path, names, [_value(path, _written(row)) for row in rows])
    titled = path.suffix.lower() != ".txt" and lines and _HEADER.fullmatch(lines[0])
    return ClassList(path, list(lines[bool(titled) :]))


def _written(row: dict[str, Any]) -> object:
    if row.get("rgb"):
        return [int(x) for x in re.findall(r"\d+", row["rgb"])]
    return row.get("hex") or int(row["number"])


def _from_json(path: Path, listed: Any) -> ClassList:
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
