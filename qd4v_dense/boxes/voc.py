"""Reads Pascal VOC's layout: a ``VOCdevkit``, one of its years, or any folder made like one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from qd4v_dense.boxes.records import Box, Labelled
from qd4v_pretrain.errors import InputError, raise_problems
from qd4v_pretrain.images import EXTENSIONS, by_name, find_files, same_spelling
from qd4v_pretrain.progress import progress
from qd4v_pretrain.text_files import read_lines


def find_years(root: Path) -> list[Path]:
    """The folders that hold ``Annotations``."""
    candidates = [[root]] + [
        [kit / "VOC2007", kit / "VOC2012"] for kit in (root, root / "VOCdevkit")
    ]
    found = (
        [folder for folder in folders if find_files(folder / "Annotations", (".xml",))]
        for folders in candidates
    )
    return next(filter(None, found), [])


def is_2007(years: Sequence[Path]) -> bool:
    return years[0].resolve().name == "VOC2007"


def read_voc(years: Sequence[Path], wanted: Sequence[str]) -> dict[str, list[Labelled]]:
    problems: list[str] = []
    splits: dict[str, list[Labelled]] = {}
    for year in years:
        lists = _lists(year, years)
        pictures = by_name(year / "JPEGImages", problems)
        files = by_name(year / "Annotations", problems, extensions=(".xml",))
        for split in (name for name in wanted if name in (lists or ["train"])):
            listed = _listed(lists[split], pictures) if lists else sorted({*pictures, *files})
            for name in progress(listed, f"Reading {split}"):
                if name not in pictures:
                    problems.append(f"{year / 'JPEGImages'}: has no picture named {name}")
                elif name not in files:
                    problems.append(f"{pictures[name]}: no {name}.xml in {year / 'Annotations'}")
                else:
                    try:
                        splits.setdefault(split, []).append(read_xml(files[name], pictures[name]))
                    except InputError as error:
                        problems.append(str(error))
    heading = "Each picture needs a whole XML file, with no object in it if the picture shows none:"
    raise_problems(heading, problems)
    return splits


def read_xml(path: Path, picture: Path) -> Labelled:
    try:
        raw = path.read_bytes()
        if b"<!ENTITY" in raw.replace(b"\0", b""):
            raise ValueError("it defines entities")
        root = ElementTree.fromstring(raw)
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        width, height = (round(_number(root, f"size/{side}", 0)) for side in ("width", "height"))
        boxes = [_box(node) for node in root.findall("object")]
    except (OSError, ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Correct it.") from None
    return Labelled(picture, path, (width, height) if width and height else None, boxes)


def _box(node: ElementTree.Element) -> Box:
    name = (node.findtext("name") or "").strip()
    if not name:
        raise ValueError("an object has no name")
    x0, y0, x1, y1 = (_number(node, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
    # Pixels count from 1 and both ends are inside. Equal ends are a stray click, and stay empty.
    corners = (x0 - (x1 > x0), y0 - (y1 > y0), x1, y1)
    difficult = (node.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
    return Box(name, corners, difficult)


def _number(node: ElementTree.Element, path: str, default: float | None = None) -> float:
    text = (node.findtext(path) or "").strip()
    if text:
        return float(text.replace(",", "."))
    if default is None:
        raise ValueError(f"an object has no {path}")
    return default


def _lists(year: Path, years: Sequence[Path]) -> dict[str, Path]:
    """With VOC 2007, as published: train on each year's trainval, and test on 2007's test."""
    folder = year / "ImageSets" / "Main"
    if is_2007(years):
        test = {"test": folder / "test.txt"} if year == years[0] else {}
        return {"train": folder / "trainval.txt", **test}
    lists = {name: folder / f"{name}.txt" for name in ("train", "val", "test")}
    if not lists["train"].exists() and (folder / "trainval.txt").exists():
        lists = {"train": folder / "trainval.txt", "test": lists["test"]}
    return {name: path for name, path in lists.items() if path.exists()}


def _listed(path: Path, pictures: dict[str, Path]) -> list[str]:
    names = []
    for line in (same_spelling(line.replace("\\", "/")) for line in read_lines(path)):
        stem, _, extension = line.rpartition(".")
        has_extension = f".{extension.lower()}" in (*EXTENSIONS, ".xml")
        names.append(stem if has_extension and line not in pictures else line)
    if not names:
        raise InputError(f"{path} lists no pictures. Add some, or remove the file.")
    return list(dict.fromkeys(names))
