"""What ``qd4v predict`` needs of a format."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol

from qd4v_core.prediction.results import Legend
from qd4v_core.reporting.reports import as_csv
from qd4v_core.storage.ownership import Record

# Each image's name and its entry, in order. They are read from disk anew at each call.
Entries = Callable[[], Iterator[tuple[str, Any]]]


class Request(NamedTuple):
    """The flags that say what is written."""

    out: Path
    format: str | None = None
    map_back: bool = False


class Place(Protocol):
    """The data set that labels are written into. An image has its name and its own path."""

    out: Path
    record: Record

    def require_listed(self, names: Sequence[str]) -> None:
        """Refuses images whose labels training would not read."""

    def image_of(self, name: str, source: Path) -> Path | None:
        """The data set's image that labels of this name would go with."""

    def labels_of(self, name: str, source: Path) -> list[Path]:
        """The files that label it already."""

    def is_in_place(self, name: str, source: Path) -> bool:
        """Whether training can read its pre-label, which the user may then have accepted."""


class Named(NamedTuple):
    """An image's path under the folder that was given. A video's frame has a number and a time."""

    name: str
    frame: int | None = None
    seconds: float | None = None


class Encoded(NamedTuple):
    """The contents of an image's own files, and what the shared one needs of it, as plain data."""

    files: Sequence[bytes] = ()
    entry: Any = None


class Writer:
    """Each image may have files of its own, and all may have a part in a `shared` one.

    A format that is a data set has a `key`, and keeps its images in `image_folder`. Labels have
    the `kind` under which training finds them.
    """

    key: str | None = None
    kind: str | None = None
    shared: str | None = None
    image_folder = "images"
    overlays = False

    def __init__(self, legend: Legend) -> None:
        self.legend = legend

    def files(self, name: str) -> list[str]:
        return []

    def encode(self, named: Named, result: Any) -> Encoded:
        """Several threads call it at once."""
        raise NotImplementedError

    def finish(self, entries: Entries) -> Iterable[str]:
        """The text of the shared file, a piece at a time."""
        return []

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        """The entries of its shared file, as an earlier job wrote it. They are kept."""
        return iter(())

    def can_extend(self, path: Path) -> bool:
        """Whether those entries and this run's can share a file."""
        return True

    def class_lists(self) -> dict[str, str]:
        """For results that are not labels, but may be moved among some: see `fit_into`."""
        return {}

    def fit_into(self, place: Any) -> dict[str, str]:
        """Take on the meaning of the labels in its predictor's `destination`, or refuse.

        Gives the text of each list of classes to write, by its name.
        """
        return {}

    def check(self, names: Sequence[str]) -> None:
        """Refuse, before any work, the names that the format cannot hold."""


class JsonList(Writer):
    """One file with a list of entries, each of which names its image. By default an image has one
    entry, with the fields of its result.
    """

    shared = "results.json"
    overlays = True

    def entries_of(self, result: Any) -> Iterable[dict[str, Any]]:
        return [result._values()]

    def encode(self, named: Named, result: Any) -> Encoded:
        source: dict[str, Any] = {"file_name": named.name}
        if named.frame is not None:
            source.update(frame=named.frame, seconds=named.seconds)
        return Encoded(entry=[{**source, **entry} for entry in self.entries_of(result)])

    def finish(self, entries: Entries) -> Iterable[str]:
        yield from json_list(json.dumps(x) for _, own in entries() for x in own)
        yield "\n"

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        with path.open(encoding="utf-8") as file:
            for line in file:
                if line.startswith("{"):
                    entry = json.loads(line.rstrip(",\n"))
                    yield entry["file_name"], [entry]


def renamed(name: str, suffix: str, folder: str = "") -> str:
    return (folder / PurePosixPath(name)).with_suffix(suffix).as_posix()


def numbered(name: str, is_free: Callable[[str], bool]) -> str:
    """The first of ``a.json``, ``a_2.json`` and so on that is free."""
    path = PurePosixPath(name)
    later = (f"{path.stem}_{number}{path.suffix}" for number in count(2))
    return next(filter(is_free, chain([name], later)))


def json_list(items: Iterable[str]) -> Iterator[str]:
    """With a line for each."""
    yield "[\n"
    for index, item in enumerate(items):
        yield f",\n{item}" if index else item
    yield "\n]"


def read_table(path: Path) -> Iterator[list[Any]]:
    """The rows of a file of `as_csv`, which writes them again as they were."""
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.reader(file):
            yield [_value(cell) for cell in row]


def _value(cell: str) -> str | float:
    if cell.startswith("-"):  # text would have an apostrophe before it
        return float(cell)
    is_marked = cell.startswith("'") and as_csv([[cell[1:]]]) == as_csv([[cell]])
    return cell[1:] if is_marked else cell
