"""What ``qd4v predict`` needs of a format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from qd4v_dense.inference.results import Legend

if TYPE_CHECKING:
    from qd4v_dense.data.prelabels.destination import Destination

# Each image's name and its entry, in order. They are read from disk anew at each call.
Entries = Callable[[], Iterator[tuple[str, Any]]]


class Named(NamedTuple):
    """An image's path under the folder that was given. A video's frame has a number and a time."""

    name: str
    frame: int | None = None
    seconds: float | None = None


class Encoded(NamedTuple):
    """The contents of an image's own files, and what the shared ones need of it, as plain data."""

    files: Sequence[bytes] = ()
    entry: Any = None


class Writer:
    """Each image may have files of its own, and all may have a part in the `shared` ones.

    A format that is a data set has a `key`, and keeps its images in `image_folder`. Labels have
    the `kind` under which training finds them.
    """

    key: str | None = None
    kind: str | None = None
    shared: Sequence[str] = ()
    image_folder = "images"
    overlays = False

    def __init__(self, legend: Legend) -> None:
        self.legend = legend

    def files(self, name: str) -> list[str]:
        return []

    def encode(self, named: Named, result: Any) -> Encoded:
        """Several threads call it at once."""
        raise NotImplementedError

    def finish(self, entries: Entries) -> Sequence[Iterable[str]]:
        """The text of each shared file, a piece at a time."""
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

    def fit_into(self, place: Destination) -> dict[str, str]:
        """Take on the meaning of the labels that are there, or refuse.

        Gives the text of each list of classes to write, by its name.
        """
        return {}

    def check(self, names: Sequence[str]) -> None:
        """Refuse, before any work, the names that the format cannot hold."""

    def is_familiar(self, path: Path) -> bool:
        """Whether the first release, which kept no record of its results, could have written it."""
        return False

    def is_unedited(self, path: Path, out: Path, name: str, image: Path) -> bool:
        """Whether it is plainly that release's file for this image."""
        return False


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
