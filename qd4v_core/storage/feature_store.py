"""The feature cache's folder: a file for each entry, shared by all runs, within a size limit.

It only ever saves time. An entry appears whole or not at all, so runs need no lock. A damaged one
is made again, and a folder that cannot be written to is a warning.
"""

from __future__ import annotations

import os
import re
import shutil
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from imagecodecs import deflate_crc32  # the same sums as zlib's, many times as fast
from torch import Tensor

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.settings import checked
from qd4v_core.storage.tensor_files import encode_tensors, read_tensors

LIMIT = "QD4V_CACHE_GB"
KEY_LENGTH = 40
_USUAL_GB = 10.0
_LEFT_FREE = 2e9  # bytes of the disk, so that the run itself can still be saved
_RECOUNTS = 20  # while the limit is written, since other runs write too
_OURS = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}\.(safetensors|[0-9a-f]{{32}}\.partial)")


class Stored(NamedTuple):
    used: float
    size: int
    name: str


class FeatureStore:
    """The entries that were used longest ago make room for new ones. A run never removes one that
    it has used itself, so a data set that is too large keeps a part of its features.
    """

    def __init__(self, folder: Path | None, limit: float) -> None:
        self.folder = folder if limit else None
        self.limit = limit
        self._used: set[str] = set()
        self._room = 0.0  # the bytes that may be written before the folder is measured again
        self._writes = True
        self._warned = False
        self._writing = threading.Lock()

    @classmethod
    def named(cls, setting: str | None = "auto") -> FeatureStore:
        """In a folder, in the usual one, or with None nowhere."""
        limit = 1e9 * checked(LIMIT, os.environ.get(LIMIT) or _USUAL_GB, float, ge=0)
        if setting == "auto":
            return cls(usual_folder(), limit)
        return cls(None if setting is None else Path(setting).expanduser(), limit)

    def has(self, key: str) -> bool:
        return self.folder is not None and os.path.isfile(self.folder / _name(key))  # noqa: PTH113

    def get(self, key: str) -> dict[str, Tensor]:
        """Empty if there is no such entry."""
        if self.folder is None or not self.has(key):
            return {}
        path = self.folder / _name(key)
        with suppress(InputError):
            tensors, header = read_tensors(path, "features", deflate_crc32)
            if header.get("key") == key:
                self._used.add(path.name)
                with suppress(OSError):
                    os.utime(path)
                return tensors
        if self.has(key) and not self._warned:  # else another run has just removed it
            log.warning(f"{path} is damaged. It will be made again, as will any others like it.")
            self._warned = True
        return {}

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.folder is None or not self._writes:
            return
        content = encode_tensors("features", tensors, {"key": key}, deflate_crc32)
        with self._writing:
            self._write(self.folder, key, content)

    def _write(self, folder: Path, key: str, content: bytes) -> None:
        partial = folder / f"{key}.{uuid.uuid4().hex}.partial"
        try:
            if self._writes and len(content) > self._room:
                self._make_room(folder, len(content))
            if self._writes:
                partial.write_bytes(content)
                partial.replace(folder / _name(key))
                self._used.add(_name(key))
                self._room -= len(content)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            self._room = 0
            if not (isinstance(error, FileNotFoundError) and folder.is_dir()):  # just cleared
                log.warning(f"Features are not being kept in {folder}: {error.strerror}.")
                self._writes = False

    def _make_room(self, folder: Path, needed: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        entries, wanted = stored_in(folder), max(needed, self.limit / _RECOUNTS)
        room = self.limit - sum(x.size for x in entries)
        room = min(room, shutil.disk_usage(folder).free - _LEFT_FREE)
        for entry in sorted(x for x in entries if x.name not in self._used):
            if room >= wanted:
                break
            (folder / entry.name).unlink(missing_ok=True)
            room += entry.size
        self._room = min(room, wanted)
        self._writes = room >= needed
        if not self._writes:
            log.info(
                f"The feature cache in {folder} is full, so no more of this run's features are "
                f"kept. It may take {self.limit / 1e9:g} GB, which {LIMIT} sets, and leaves "
                f"{_LEFT_FREE / 1e9:g} GB of the disk free."
            )


def usual_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qd4v"
    return Path(os.environ.get("QD4V_CACHE") or usual) / "features"


def stored_in(folder: Path) -> list[Stored]:
    """Only files with names that the cache gives, since a user may name a folder of their own."""
    found = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in (x for x in entries if _OURS.fullmatch(x.name)):
            with suppress(FileNotFoundError):
                found.append(Stored(entry.stat().st_mtime, entry.stat().st_size, entry.name))
    return found


def _name(key: str) -> str:
    return f"{key}.safetensors"
