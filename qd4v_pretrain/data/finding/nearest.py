"""Tells which of several lists of classes are meant for a folder of labels."""

from collections.abc import Iterable
from pathlib import Path


class Nearest:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._inside: dict[Path, list[Path]] = {}
        self._below: dict[Path, list[Path]] = {}
        for path in paths:
            self._inside.setdefault(path.parent, []).append(path)
            for folder in path.parents:
                self._below.setdefault(folder, []).append(path)

    def to(self, folder: Path) -> list[Path]:
        """Those in it or in the first folder above that has any, or else those closest beside."""
        for index in (self._inside, self._below):
            for above in (folder, *folder.parents):
                if above in index:
                    return index[above]
        return []
