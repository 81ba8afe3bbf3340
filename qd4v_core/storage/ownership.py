"""A command removes or replaces only what it wrote itself, and a failed write is an error.

A `Folder` notes each file in its `Record` before putting it in place, so the record is never behind
the folder, whenever the process is killed.
"""

from __future__ import annotations

import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import filelock

from qd4v_core.errors import InputError
from qd4v_core.progress import log

if TYPE_CHECKING:
    from PIL import Image

FORMAT = 1
OUTPUTS = ".qd4v-outputs"
LONGEST_NAME = 255  # bytes, on the usual file systems
GROWING = "any"  # in place of a checksum, for a file that is appended to


class Record:
    """What commands wrote in a folder, kept there as JSON lines that are only ever appended.

    `files` has each path's checksums, and `states` what has been said of the folder as a whole.
    With `within`, only paths that begin with one of those names are its business.
    """

    def __init__(self, path: Path, within: Sequence[str] = ()) -> None:
        self.path = path
        self.folder = path.parent
        self.within = within
        self.files: dict[str, set[str]] = {}
        self.states: set[str] = set()

    def read(self) -> Record:
        try:
            lines = self.path.read_bytes().splitlines() if self.path.is_file() else []
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}. Allow that.") from None
        for line in lines:
            # A line that a kill cut off is lost, and its file then counts as the user's.
            with suppress(ValueError, TypeError, AttributeError):
                self._take(json.loads(line))
        return self

    def save(self) -> None:
        """Write it anew, as it is in memory."""
        entries: list[dict[str, Any]] = [{"format": FORMAT}]
        entries += [{"state": state} for state in sorted(self.states)]
        entries += [{"file": x, "sum": y} for x, sums in self.files.items() for y in sorted(sums)]
        write_text(self.path, "\n".join(map(json.dumps, entries)))

    def add(self, **entry: Any) -> None:
        with writing(self.path), self.path.open("a") as file:
            header = "" if file.tell() else json.dumps({"format": FORMAT})
            file.write(f"{header}\n{json.dumps(entry)}")
        self._take(entry)

    def _take(self, entry: dict[str, Any]) -> None:
        if entry.get("format", FORMAT) > FORMAT:
            raise InputError(f"{self.path} has format {entry['format']}. Upgrade qd4v.")
        if "state" in entry:
            self.states.add(entry["state"])
        elif not self._covers(entry.get("file", "")):
            return
        elif entry.get("sum") is None:
            self.files.pop(entry["file"], None)
        else:
            self.files.setdefault(entry["file"], set()).add(str(entry["sum"]))

    def _covers(self, name: str) -> bool:
        parts = PurePosixPath(name).parts
        inside = bool(parts) and parts[0] != "/" and ".." not in parts
        return inside and (not self.within or parts[0] in self.within)

    def name_of(self, path: Path) -> str | None:
        with suppress(ValueError):
            name = path.absolute().relative_to(self.folder.absolute()).as_posix()
            return name if self._covers(name) else None
        return None

    def note(self, name: str, checksum: str) -> None:
        if checksum not in self.files.get(name, ()):
            self.add(file=name, sum=checksum)

    def owns(self, name: str) -> bool:
        """Whether the file is there as it was written."""
        path, sums = self.folder / name, self.files.get(name, ())
        try:
            if not sums or path.is_symlink() or not path.is_file():
                return False
            if GROWING in sums:
                return True
            sized = any(x.startswith(f"{path.stat().st_size}-") for x in sums)
            return sized and checksum_of(path) in sums
        except OSError:
            return False

    def is_free(self, name: str) -> bool:
        """Whether writing that file would lose nothing: it is absent, or as it was written."""
        return not os.path.lexists(self.folder / name) or self.owns(name)

    def remove(self, names: Iterable[str]) -> None:
        """Those that are as they were written, and the folders that this leaves empty."""
        for name in list(names):
            with writing(self.folder / name):
                if self.owns(name):
                    (self.folder / name).unlink()
            self.add(file=name, sum=None)
            self.remove_empty_folders(name)

    def remove_empty_folders(self, name: str) -> None:
        for parent in PurePosixPath(name).parents[:-1]:
            with suppress(OSError):
                (self.folder / parent).rmdir()


@dataclass(frozen=True)
class Folder:
    """A `record`'s folder, or one `inside` it. What is written through this is noted first."""

    record: Record
    inside: str = ""

    @property
    def path(self) -> Path:
        return self.record.folder / self.inside

    def subfolder(self, name: str) -> Folder:
        make_folder(self.path / name)
        return Folder(self.record, f"{self.inside}/{name}".lstrip("/"))

    def write(self, name: str, content: str | bytes | memoryview) -> None:
        if isinstance(content, str):
            content = content.encode(errors="replace")
        with self.writing(name) as partial:
            partial.write_bytes(content)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A temporary path to write to, which gets this name only once it is complete."""
        path = self.path / name
        make_folder(path.parent)
        with atomic_path(path, self._put) as partial:
            if self.record.within:
                # A checkpoint's name is not used again, so nothing would replace what a kill left.
                self._claim(partial)
            yield partial

    def rename(self, name: str, new_name: str) -> None:
        with writing(self.path / new_name):
            self._put(self.path / name, self.path / new_name)

    def claim(self, *names: str) -> None:
        """Note files that a library is about to write itself, as logs are."""
        for name in names:
            self._claim(self.path / name)

    @contextmanager
    def claiming_new(self) -> Iterator[None]:
        """Note the files that appear here, for a library that chooses their names itself."""
        before = set(self.path.rglob("*"))
        try:
            yield
        finally:
            for path in sorted(set(self.path.rglob("*")) - before):
                if path.is_file():
                    self._claim(path)

    def _claim(self, path: Path) -> None:
        if name := self.record.name_of(path):
            self.record.note(name, GROWING)

    def _put(self, source: Path, path: Path) -> None:
        if name := self.record.name_of(path):
            self.record.note(name, checksum_of(source))
            if not self.record.is_free(name):
                keep_beside(path)
        source.replace(path)


def checksum_of(path: Path) -> str:
    size = value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size += len(block)
            value = zlib.crc32(block, value)
    return f"{size}-{value:08x}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as raised:
        error = raised if isinstance(raised, OSError) else raised.__context__  # torch.save wraps it
        if not isinstance(error, OSError):
            raise
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. What was there is unchanged. "
            "Make room or allow writing, and try again."
        ) from None


@contextmanager
def atomic_path(path: Path, put: Callable[[Path, Path], object] | None = None) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` only once it is complete."""
    partial = _marked(path, ".", ".partial")
    try:
        with writing(path):
            yield partial
            with partial.open("r+b") as file:  # or a power cut could leave the name with no content
                os.fsync(file.fileno())
            (put or Path.replace)(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def lock(path: Path, if_taken: str) -> AbstractContextManager[object]:
    """Takes the lock at once, and releases it at the end of ``with``. `if_taken` is a message."""
    with writing(path):
        try:
            return filelock.FileLock(path, timeout=0).acquire()
        except filelock.Timeout:
            raise InputError(if_taken) from None


def _marked(path: Path, before: str, after: str) -> Path:
    """With these around its stem, which is shortened if the name would be too long."""
    name = f"{before}{path.stem}{after}{path.suffix}"
    if len(os.fsencode(name)) > LONGEST_NAME:
        checksum = zlib.crc32(os.fsencode(path.name))
        name = f"{before}{path.stem[:40]}-{checksum:08x}{after}{path.suffix}"
    return path.with_name(name)


def keep_beside(path: Path) -> None:
    """For a user's file that turns up in the way once work has begun, too late to refuse."""
    names = (_marked(path, "", f".kept{number or ''}") for number in count())
    kept = next(name for name in names if not os.path.lexists(name))
    with writing(kept):
        path.rename(kept)
    log.warning(f"{path} may hold changes of yours, so it is kept as {kept.name}.")


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def encode_image(image: Image.Image, kind: str, **options: Any) -> bytes:
    """Given a file, Pillow writes to its descriptor, and can miss that the write fell short."""
    content = io.BytesIO()
    image.save(content, format=kind, **options)
    return content.getvalue()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The folder {folder} cannot be made: {error.strerror}. Choose another path."
        ) from None


def in_the_way(folder: Path, name: str) -> Path | None:
    """What lies where that file would go, or where one of its folders would."""
    for parent in PurePosixPath(name).parents:
        if os.path.lexists(folder / parent) and not (folder / parent).is_dir():
            return folder / parent
    return folder / name if os.path.lexists(folder / name) else None
