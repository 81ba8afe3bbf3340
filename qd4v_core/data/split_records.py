"""A run's ``splits.json``, which says on which side each image was."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qd4v_core import runs
from qd4v_core.data.fingerprints import digest_of
from qd4v_core.errors import InputError
from qd4v_core.storage.upgrades import upgraded_splits

FORMAT = 2
# The values of the setting ``split_by``. The second and the third are earlier releases' ways.
BY_CONTENT, BY_NAME, SHUFFLED, AS_PUBLISHED = SPLIT_BY = ("content", "name", "shuffle", "published")
_MOST_DIGESTS = 200_000


class SplitRecord(NamedTuple):
    """Images by their paths under the data folder `root`. `folds` has those that each fold scored.

    `left_out` has those that are related to scored ones, and `digests` tell the files that the run
    learnt from under any name. It also knows all that the `earlier` runs learnt from.
    """

    fit: Sequence[str]
    held_out: Sequence[str]
    report: Sequence[str]
    folds: Sequence[Sequence[str]] = ()
    split_by: str = BY_CONTENT
    left_out: Sequence[str] = ()
    root: str | None = None
    digests: Sequence[str] = ()
    earlier: Sequence[str] = ()

    @property
    def learnt(self) -> list[str]:
        return [*self.fit, *self.held_out]

    def under(self, root: Path, more: Iterable[Path] = ()) -> SplitRecord:
        """With its `root`, and the digests of its own images and of `more` that it learnt from."""
        files = [*(root / name for name in self.learnt), *more]
        found = map(digest_of, files if len(files) <= _MOST_DIGESTS else [])
        digests = sorted({*self.digests, *filter(None, found)})
        return self._replace(root=str(root.resolve()), digests=digests)

    def as_json(self) -> str:
        content: dict[str, Any] = {"format": FORMAT}
        for role in ("fit", "held_out", "report"):
            content[role] = list(dict.fromkeys(getattr(self, role)))
        if self.folds:
            content["folds"] = [list(dict.fromkeys(fold)) for fold in self.folds]
        for key in ("split_by", "left_out", "root", "digests", "earlier"):
            if value := getattr(self, key):
                content[key] = value
        return json.dumps(content, indent=1) + "\n"


def read_splits(run: Path) -> SplitRecord | None:
    """None for a run of the first release, which wrote none."""
    import pydantic  # the device tests run without it

    path = run / runs.SPLITS
    if not path.is_file() or runs.SPLITS not in runs.record_of(run).files:
        return None
    try:
        found = upgraded_splits(json.loads(path.read_bytes()))
        if found["format"] > FORMAT:
            raise InputError(f"{path} has format {found['format']}. Upgrade qd4v.")
        fields = {key: found[key] for key in SplitRecord._fields if key in found}
        return pydantic.TypeAdapter(SplitRecord).validate_python(fields)
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged. Copy it again, or remove it.") from None


def began_with(run: Path) -> str | None:
    """The ``split_by`` that the run to be resumed there must keep, if it is a former default."""
    if (recorded := read_splits(run)) is not None:
        return recorded.split_by if recorded.split_by in (BY_NAME, SHUFFLED) else None
    files = runs.record_of(run).files if (run / runs.MARKER).is_file() else {}
    return SHUFFLED if runs.SPLITS not in files and set(files) - {runs.LOG} else None


def runs_among(sources: Iterable[str | Path]) -> list[str]:
    """The runs that these backbones or weights lie in."""
    paths = (Path(source) for source in sources if source)
    found = set()
    for path in filter(Path.exists, paths):
        folder = path if path.is_dir() else path.parent
        if folder.name == runs.CHECKPOINTS:
            folder = folder.parent
        if (folder / runs.MARKER).is_file():
            found.add(str(folder.resolve()))
    return sorted(found)


def records_of(folders: Iterable[str | Path]) -> dict[Path, SplitRecord]:
    """Of these runs, and of all that they began from."""
    found: dict[Path, SplitRecord] = {}
    waiting = [Path(folder) for folder in folders]
    while waiting:
        if (run := waiting.pop()) not in found and (recorded := read_splits(run)) is not None:
            found[run] = recorded
            waiting += map(Path, recorded.earlier)
    return found
