"""Decides before any work which images ``qd4v predict`` does, and refuses to lose a result."""

import filecmp
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from qd4v_core.errors import raise_problems
from qd4v_core.prediction.journal import Journal
from qd4v_core.prediction.sources import Frames, Images
from qd4v_core.prediction.writer import Place, Writer
from qd4v_core.storage.ownership import Record

_SHOWN = 5


@dataclass(frozen=True)
class Planner:
    """`files` gives the names of an image's own results. Labels have a `place`."""

    source: Images | Frames
    writer: Writer
    files: Callable[[str], list[str]]
    journal: Journal
    record: Record
    place: Place | None

    def done(self) -> set[str]:
        """By this job before. A corrected result counts, and a video goes on from one place."""

        def is_done(name: str) -> bool:
            if self.journal.stamps.get(name) != self.source.stamp(name):
                return False
            return all(map(is_there, self.files(name), self.journal[name]["sums"]))

        def is_there(file: str, checksum: int) -> bool:
            """Another job may have written its own result under that name."""
            path = self.record.folder / file
            if self.record.owns(file):
                return zlib.crc32(path.read_bytes()) == checksum
            return path.is_file()

        choose = takewhile if isinstance(self.source, Frames) else filter
        return set(choose(is_done, self.source.names))

    def kept(self, done: set[str], resume: bool, overwrite: bool) -> set[str]:
        """The images whose labels stay as they are. Only unedited pre-labels are ever replaced."""
        if (place := self.place) is None:
            return set()
        is_unedited = cache(place.record.owns)
        kept, lost = set(), []
        for name in self.source.names:
            own = [*self.writer.files(name)[:1], self.writer.shared]
            path = self.source.paths[name]
            labels = self._labels_of(name)
            names = {file: place.record.name_of(file) for file in labels}
            theirs = [
                x
                for x in labels
                if not names[x] or names[x] not in own or not is_unedited(names[x])
            ]
            if theirs and (resume or overwrite or name in done):
                kept.add(name)
            elif theirs:
                lost.append(f"{theirs[0]}: labels {name} already.")
            elif not labels or name in done or overwrite:
                continue
            elif resume:
                if self._is_whole(name) and not self._has_changed(name):
                    kept.add(name)
            elif place.is_in_place(name, path) and not self.journal.repeats(name):
                lost.append(f"{labels[0]}: labels {name} already.")
        heading = (
            "These labels would be lost. To keep them and predict the other images, pass --resume. "
            "To replace the pre-labels that nobody has corrected too, pass --overwrite. Or choose "
            "another --out:"
        )
        raise_problems(heading, lost, _SHOWN)
        return kept

    def require_own_names(self, overwrite: bool) -> None:
        """A result must not pass to another image of the same name, or replace that one's."""
        problems, doubtful = [], []
        for name in self.source.names:
            if self.journal.earlier.get(name) == self.source.stamp(name):
                continue
            path = self.source.paths[name]
            image = self.place.image_of(name, path) if self.place else None
            if image is None or isinstance(self.source, Frames):
                doubtful.append(name)
            elif not _is_same(path, image):
                problems.append(f"{path}: {image} has that name.")
        if doubtful and not overwrite:
            problems += self._taken(doubtful)
        heading = (
            "Other images of these names are in --out, or have their results there. Rename these, "
            "predict the folder above both, or choose another --out:"
        )
        raise_problems(heading, problems, _SHOWN)

    def _taken(self, names: list[str]) -> list[str]:
        out = self.record.folder
        others = {self._result_of(x): stamp for x, stamp in self.journal.of_other_jobs().items()}

        def is_anothers(name: str) -> bool:
            return others.get(self._result_of(name)) not in (None, self.source.stamp(name))

        names = list(filter(is_anothers, names))
        problems = []
        listed = set()
        if names and self.writer.shared and self.record.owns(self.writer.shared):
            listed = {name for name, _ in self.writer.read(out / self.writer.shared)}
        for name in names:
            written = any(os.path.lexists(out / file) for file in self.files(name))
            if written or name in listed or self._labels_of(name):
                problems.append(f"{name}: has a result in {out}, from another folder or video.")
        return problems

    def _result_of(self, name: str) -> str:
        return next(iter(self.files(name)), name)

    def _labels_of(self, name: str) -> list[Path]:
        if self.place is None:
            return []
        own = [self.place.out / file for file in self.writer.files(name)[:1]]
        found = self.place.labels_of(name, self.source.paths[name])
        return [*found, *(path for path in own if os.path.lexists(path))]

    def _is_whole(self, name: str) -> bool:
        """A stop may have come between a frame's labels and its image."""
        is_frame = isinstance(self.source, Frames)
        return not is_frame or all((self.record.folder / x).exists() for x in self.files(name))

    def _has_changed(self, name: str) -> bool:
        return self.journal.earlier.get(name, self.source.stamp(name)) != self.source.stamp(name)


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    except OSError:  # reading the image will say why
        return True
