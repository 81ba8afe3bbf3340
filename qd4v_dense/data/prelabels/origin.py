"""What a run remembers of the data that it was trained on, so that pre-labels fit into it."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

CLASS_NUMBERS = "class_numbers"  # a key of a run's record


class Origin(NamedTuple):
    """`root` is a digest of the data's folder, so an exported file does not give its path away.
    `numbering` has the names of the classes by the numbers that YOLO's files gave them.
    """

    root: str | None = None
    numbering: Mapping[int, str] = {}

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Origin:
        """From JSON, whose keys are text."""
        return cls(stored["root"], {int(key): name for key, name in stored["numbering"].items()})

    def holds(self, folder: Path) -> bool:
        """Whether it lies in the folder that the run was trained on."""
        folder = folder.resolve()
        return any(_digest(path) == self.root for path in (folder, *folder.parents))


def class_numbers(items: Iterable[object]) -> dict[str, str]:
    """For a run's record: the numbering that most of these labelled images have, if any."""
    numberings = (getattr(item, "numbering", None) for item in items)
    counts = Counter(tuple(own.items()) for own in numberings if own)
    return {str(number): name for own, _ in counts.most_common(1) for number, name in own}


def origin_of(data: Path | str | None, record: Mapping[str, Any]) -> Origin:
    root = _digest(Path(data)) if data else None
    return Origin.read({"root": root, "numbering": record.get(CLASS_NUMBERS) or {}})


def _digest(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder)).hexdigest()
