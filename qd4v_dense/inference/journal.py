"""The images that ``qd4v predict`` has done, with their results, as JSON lines that only grow.

The shared files are made from it at the end, so no result waits in memory, and a job can go on.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.ownership import writing
from qd4v_pretrain.core.runs import require_same

FORMAT = 1


class Journal:
    """Each source and format has its own, so that jobs can share a folder of results."""

    def __init__(
        self, out: Path, source: Path, key: str | None, identity: Mapping[str, Any]
    ) -> None:
        digest = hashlib.sha256(os.fsencode(f"{key} {source.resolve()}")).hexdigest()
        self.path, self.identity = out / f".qd4v-progress-{digest[:12]}", dict(identity)
        self.stamps: dict[str, str] = {}
        self._offsets: dict[str, int] = {}
        self._end = 0

    def recall(self, resume: bool) -> None:
        """The same job goes on by itself if it was cut short, and with `resume` if it finished."""
        earlier, finished = None, False
        # A line that a kill cut off is lost, with any after it, and those images are done again.
        with suppress(OSError, ValueError, LookupError, TypeError), self.path.open("rb") as file:
            for line in (line for line in file if line.endswith(b"\n")):
                entry = json.loads(line)
                if earlier is None:
                    if entry["format"] > FORMAT:
                        raise InputError(f"{self.path} has format {entry['format']}. Upgrade qd4v.")
                    earlier = dict(entry["identity"])
                elif not (finished := "finished" in entry):
                    self._note(entry)
                self._end += len(line)
        if resume and earlier is not None:
            require_same(self.path.parent, earlier, self.identity, (), "leave out --resume")
        if earlier != self.identity or (finished and not resume):
            self.stamps, self._offsets, self._end = {}, {}, 0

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
        self.stamps[entry["name"]], self._offsets[entry["name"]] = entry["stamp"], self._end

    def __getitem__(self, name: str) -> dict[str, Any]:
        with self.path.open("rb") as file:
            file.seek(self._offsets[name])
            return json.loads(file.readline())
