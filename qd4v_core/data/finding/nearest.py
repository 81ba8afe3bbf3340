"""Tells which of several lists of classes are meant for a folder of labels."""

from collections.abc import Iterable
from pathlib import Path

from qd4v_core.data.finding.results import is_prelabel
from qd4v_core.data.finding.words import Meaning, meaning


class Nearest:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._inside: dict[Path, list[Path]] = {}
        self._below: dict[Path, list[Path]] = {}
        self._own: dict[Path, list[Path]] = {}
        for path in paths:
            if is_prelabel(path):  # which says nothing of the labels around its own
                self._own.setdefault(path.parent, []).append(path)
                continue
            self._inside.setdefault(path.parent, []).append(path)
            for folder in path.parents:
                self._below.setdefault(folder, []).append(path)

    def to(self, folder: Path) -> list[Path]:
        """Those in it or in the first folder above that has any, or else those closest beside."""
        inner = folder
        for above in (folder, *folder.parents):
            names = {meaning(inner.name), meaning(above.name)}
            if above in self._own and (above == folder or names != {Meaning()}):
                return [*self._inside.get(above, []), *self._own[above]]
            if above in self._inside:
                break
            inner = above
        for index in (self._inside, self._below):
            for above in (folder, *folder.parents):
                if above in index:
                    return index[above]
        return []
