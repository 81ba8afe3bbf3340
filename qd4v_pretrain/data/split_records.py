"""A run's ``splits.json``, which says on which side each image was."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_pretrain.core import runs
from qd4v_pretrain.core.errors import InputError

FORMAT = 1


class SplitRecord(NamedTuple):
    """Images by their paths under the data folder. `folds` has those that each fold scored."""

    fit: Sequence[str]
    held_out: Sequence[str]
    report: Sequence[str]
    folds: Sequence[Sequence[str]] = ()
    shuffled: bool = False

    def write(self, run: Path) -> None:
        sides = {key: list(dict.fromkeys(getattr(self, key))) for key in self._fields[:3]}
        folds = {"folds": [list(dict.fromkeys(x)) for x in self.folds]} if self.folds else {}
        shuffled = {"shuffled": True} if self.shuffled else {}
        text = json.dumps({"format": FORMAT, **sides, **folds, **shuffled}, indent=1)
        runs.write_text(run / runs.SPLITS, text + "\n")


def read_splits(run: Path) -> SplitRecord | None:
    """None for a run of the first release, which wrote none."""
    path = run / runs.SPLITS
    if runs.SPLITS not in runs.record_of(run).files or not path.is_file():
        return None
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise InputError(f"{path} has format {found['format']}. Upgrade qd4v.")
        fit, held_out, report = ([str(x) for x in found[key]] for key in SplitRecord._fields[:3])
        return SplitRecord(fit, held_out, report, found.get("folds", ()), "shuffled" in found)
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged. Copy it again, or remove it.") from None


def was_shuffled(run: Path) -> bool:
    """Whether the run that is to be resumed there began with the first release's splits."""
    if (recorded := read_splits(run)) is not None:
        return recorded.shuffled
    files = runs.record_of(run).files if (run / runs.MARKER).is_file() else {}
    return runs.SPLITS not in files and bool(set(files) - {runs.LOG})


def derive_splits(run: Path, reported: Sequence[str], more: Sequence[str] = ()) -> SplitRecord:
    """For a run that is made from `run`. It has learnt from all that that did, and from `more`."""
    source = read_splits(run) or SplitRecord([], [], [])
    held_out = set(source.held_out)
    fit = [*source.fit, *(name for name in more if name not in held_out)]
    return SplitRecord(fit, source.held_out, reported, (), source.shuffled)
