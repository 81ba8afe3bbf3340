"""Guards a folder of results that is not a run, such as the one that ``predict`` writes to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from qd4v_core.errors import InputError, raise_problems
from qd4v_core.storage.ownership import (
    OUTPUTS,
    Folder,
    Record,
    checksum_of,
    in_the_way,
    make_folder,
    recording,
    writing,
)

LOCK = ".qd4v-lock"


class Outputs:
    """The files that a command will write in `folder`, which is not a run and may hold others.

    Make it before work starts: it refuses to replace an input, a file that qd4v did not write, or
    one that has been edited since. Then write the files inside ``with``.

    The first release kept no record. Of a file that has none, `unedited` says whether it is
    plainly a result of that release, and `familiar` whether it could be one, perhaps edited. The
    first kind is replaced, and the second is kept beside its replacement if the two differ.
    """

    def __init__(
        self,
        folder: Path,
        names: Iterable[str],
        *,
        inputs: Iterable[Path] = (),
        unedited: Callable[[Path], bool] = lambda _: False,
        familiar: Callable[[Path], bool] = lambda _: False,
        flag: str = "--out",
        locked: bool = False,
    ) -> None:
        """Pass `locked` from inside `working_alone`."""
        self._flag, self._locked = flag, locked
        self.record, self._adopted = Record(folder / OUTPUTS).read(), list[str]()
        self._names, given = Counter(iter(names)), {path.resolve() for path in inputs}
        self._stack, problems = ExitStack(), []
        for name, times in self._names.items():
            if times > 1:
                problems.append(f"{folder / name}: two results would have this name.")
            if (path := in_the_way(folder, name)) is None:
                continue
            plain = path == folder / name and path.is_file() and not path.is_symlink()
            if path.resolve() in given:
                problems.append(f"{path}: is an input.")
            elif plain and name in self.record.files:
                if not self.record.owns(name):
                    problems.append(f"{path}: has changed since qd4v wrote it.")
            elif plain and _passes(unedited, path):
                self._adopted.append(name)
            elif not (plain and _passes(familiar, path)):
                problems.append(f"{path}: is not a result that qd4v wrote.")
        heading = f"These files would be lost. Move them, or choose another {flag}:"
        raise_problems(heading, list(dict.fromkeys(problems)), 5)

    def __enter__(self) -> Folder:
        folder = self.record.folder
        if not self._locked:
            self._stack.enter_context(working_alone(folder, self._flag))
        for parent in dict.fromkeys((folder / name).parent for name in self._names):
            make_folder(parent)
        for name in self._adopted:
            self.record.note(name, checksum_of(folder / name))
        self._stack.enter_context(recording(self.record))
        return Folder(self.record)

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextmanager
def working_alone(folder: Path, flag: str = "--out") -> Iterator[None]:
    """Keeps other commands from writing their results in `folder` meanwhile."""
    make_folder(folder)
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    with writing(folder / LOCK):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another command is writing to {folder}. Wait for it, or choose another {flag}."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _passes(test: Callable[[Path], bool], path: Path) -> bool:
    try:
        return test(path)
    except (InputError, OSError, ValueError, TypeError, LookupError):
        return False
