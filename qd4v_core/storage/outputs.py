"""Guards a folder of results that is not a run, such as the one that ``predict`` writes to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from qd4v_core.errors import raise_problems
from qd4v_core.storage.ownership import (
    OUTPUTS,
    Folder,
    Record,
    in_the_way,
    lock,
    make_folder,
)

LOCK = ".qd4v-lock"


class Outputs:
    """The files that a command will write in `folder`, which is not a run and may hold others.

    Make it before work starts: it refuses to replace an input, a file that qd4v did not write, or
    one that has been edited since. ``with`` then gives the `Folder` to write them in.
    """

    def __init__(
        self,
        folder: Path,
        names: Iterable[str],
        *,
        inputs: Iterable[Path] = (),
        flag: str = "--out",
        locked: bool = False,
    ) -> None:
        """Pass `locked` from inside `working_alone`."""
        self.record = Record(folder / OUTPUTS).read()
        self._flag = flag
        self._locked = locked
        self._stack = ExitStack()
        given = {path.resolve() for path in inputs}
        problems = []
        self._names = Counter(iter(names))
        for name, times in self._names.items():
            if times > 1:
                problems.append(f"{folder / name}: two results would have this name.")
            if (path := in_the_way(folder, name)) is None:
                continue
            plain = path == folder / name and path.is_file() and not path.is_symlink()
            if path.resolve() in given:
                problems.append(f"{path}: is an input.")
            elif not plain or name not in self.record.files:
                problems.append(f"{path}: is not a result that qd4v wrote.")
            elif not self.record.owns(name):
                problems.append(f"{path}: has changed since qd4v wrote it.")
        heading = f"These files would be lost. Move them, or choose another {flag}:"
        raise_problems(heading, list(dict.fromkeys(problems)), 5)

    def __enter__(self) -> Folder:
        folder = self.record.folder
        if not self._locked:
            self._stack.enter_context(working_alone(folder, self._flag))
        for parent in dict.fromkeys((folder / name).parent for name in self._names):
            make_folder(parent)
        return Folder(self.record)

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def working_alone(folder: Path, flag: str = "--out") -> AbstractContextManager[object]:
    """Keeps other commands from writing their results in `folder` meanwhile."""
    make_folder(folder)
    if_taken = f"Another command is writing to {folder}. Wait for it, or choose another {flag}."
    return lock(folder / LOCK, if_taken)
