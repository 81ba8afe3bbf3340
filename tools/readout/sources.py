"""From what ``--data`` says to a data set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.errors import InputError, did_you_mean
from qd4v_pretrain.reading.limits import require_classes
from qd4v_pretrain.reading.tree import unwrap
from qd4v_tools.readout.catalogue import CATALOGUE, read_named
from qd4v_tools.readout.data import Data
from qd4v_tools.readout.folders import read_class_folders
from qd4v_tools.readout.keypoints import find_coco, read_coco, read_leeds
from qd4v_tools.readout.tables import find_tables, read_tables


class Source(NamedTuple):
    """A folder or file, perhaps of a set in the catalogue. As text, ``PATH`` or ``NAME=PATH``."""

    path: Path
    known_as: str | None = None

    @classmethod
    def parse(cls, text: str) -> Source:
        name, equals, path = text.partition("=")
        if not equals or Path(text).exists():
            return cls(Path(text))
        if name not in CATALOGUE:
            raise InputError(
                f"'{name}' is not a known data set.{did_you_mean(name, CATALOGUE)} "
                f"The known ones are {', '.join(CATALOGUE)}."
            )
        return cls(Path(path).expanduser(), name)

    def __str__(self) -> str:
        return f"{self.known_as}=" * bool(self.known_as) + str(self.path.resolve())

    @property
    def name(self) -> str:
        return self.known_as or self.path.resolve().name

    def read(self, columns: Sequence[str] = (), task: str = "auto", drawn_on: str = "auto") -> Data:
        """`columns` and `task` are for tables, and `drawn_on` for keypoints."""
        if self.known_as is not None:
            return read_named(self.known_as, self.path)
        data = _recognise(self.path, columns, task, drawn_on)
        if not data.pictures:
            raise InputError(f"{self.path} labels no pictures. Add some.")
        if data.kind == "classes":
            require_classes(len(data.names), "classification", self.path)
        return data


def _recognise(path: Path, columns: Sequence[str], task: str, drawn_on: str) -> Data:
    if not path.exists():
        known = f", or {path}=DIR for that data set" * (str(path) in CATALOGUE)
        raise InputError(f"{path} does not exist. Pass the folder that holds the data{known}.")
    if path.is_file():
        if path.suffix.lower() == ".json":
            folder = path.absolute().parent
            root = folder.parent if folder.name == "annotations" else folder
            return read_coco([path.absolute()], root, drawn_on)
        if path.suffix == ".mat":
            return read_leeds(path.parent, drawn_on)
        return read_tables([path], columns, task)
    for folder in dict.fromkeys([path, unwrap(path)]):
        if (folder / "joints.mat").is_file():
            return read_leeds(folder, drawn_on)
        if found := find_coco(folder):
            return read_coco(found, folder, drawn_on)
        if found := find_tables(folder):
            return read_tables(found, columns, task)
    return read_class_folders(path)
