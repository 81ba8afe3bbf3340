"""The images that ``qd4v predict`` has done, with their results, as JSON lines that only grow.

The shared files are made from it at the end, so no result waits in memory, and a job can go on.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.runs import require_same
from qd4v_core.storage.ownership import writing

FORMAT = 1
_PREFIX = ".qd4v-progress-"


class Journal:
    """Each source and format has its own, so that jobs can share a folder of results.

    `stamps` has the images that count as done, and `earlier` all that the file names.
    """

    def __init__(
        self, out: Path, source: Path, key: str | None, identity: Mapping[str, Any]
    ) -> None:
        digest = hashlib.sha256(os.fsencode(f"{key} {source.resolve()}")).hexdigest()
        self.path = out / f"{_PREFIX}{digest[:12]}"
        self.identity = dict(identity)
        self.stamps: dict[str, str] = {}
        self.earlier: dict[str, str] = {}
        self._offsets: dict[str, int] = {}
        self._end = 0
        self._is_same_job = False

    def recall(self, resume: bool, strictly: bool = True) -> None:
        """The same job goes on by itself if it was cut short, and with `resume` if it finished.

        Another job starts anew, or `strictly` is refused with `resume`.
        """
        self._forget()
        earlier, finished = None, False
        for entry, length in _lines_of(self.path):
            if earlier is None:
                earlier = entry["identity"]
            elif not (finished := "finished" in entry):
                self._note(entry)
            self._end += length
        if resume and strictly and earlier is not None:
            require_same(self.path.parent, earlier, self.identity, (), "leave out --resume")
        self.earlier = dict(self.stamps)
        self._is_same_job = earlier == self.identity
        if not self._is_same_job or (finished and not resume):
            self._forget()

    def _forget(self) -> None:
        self.stamps, self._offsets, self._end = {}, {}, 0

    def repeats(self, name: str) -> bool:
        """Whether the same model and flags did that image, or may have been stopped at it."""
        return self._is_same_job and (name in self.earlier or self._end > 0)

    def of_other_jobs(self) -> dict[str, str]:
        """The stamps of the images that other jobs have done in the same folder."""
        others = [path for path in self.path.parent.glob(f"{_PREFIX}*") if path != self.path]
        others.sort(key=lambda path: path.stat().st_mtime_ns)
        entries = (entry for path in others for entry, _ in _lines_of(path))
        return {entry["name"]: entry["stamp"] for entry in entries if "name" in entry}

    def __enter__(self) -> "Journal":
        with writing(self.path):
            self._file = self.path.open("ab")
            self._file.truncate(self._end)
        if not self._end:
            self.add({"format": FORMAT, "identity": self.identity})
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a full disk has been reported
            self._file.close()

    def add(self, entry: Mapping[str, Any]) -> None:
        """An image's has its ``name``, and a ``stamp`` that changes when its file does."""
        line = json.dumps(entry).encode() + b"\n"
        with writing(self.path):
            self._file.write(line)
            self._file.flush()
        if "name" in entry:
            self._note(entry)
        self._end += len(line)

    def _note(self, entry: Mapping[str, Any]) -> None:
        self.stamps[entry["name"]] = entry["stamp"]
        self._offsets[entry["name"]] = self._end

    def __getitem__(self, name: str) -> dict[str, Any]:
        with self.path.open("rb") as file:
            file.seek(self._offsets[name])
            return json.loads(file.readline())


def _lines_of(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its length. A line that a kill cut off is lost, with any after it."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        for number, line in enumerate(file):
            entry = json.loads(line)
            if not number and entry["format"] > FORMAT:
                raise InputError(f"{path} has format {entry['format']}. Upgrade qd4v.")
            needed = {"name", "stamp"} if number else {"identity"}
            if not line.endswith(b"\n") or not (needed <= set(entry) or entry["finished"]):
                return
            yield entry, len(line)
