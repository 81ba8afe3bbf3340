"""Tells which images a stored run has learnt from, under any name, and which it has not."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from qd4v_core.data.fingerprints import digest_of
from qd4v_core.data.groups import Groups
from qd4v_core.data.relations import Relations
from qd4v_core.data.split_records import SplitRecord
from qd4v_core.errors import InputError

_MOST_OF_THEM = 0.9


class NothingUnseenError(InputError):
    """No image is left to score a run on. With `own_data`, they are just those that it learnt."""

    def __init__(self, message: str, own_data: bool = False) -> None:
        super().__init__(message)
        self.own_data = own_data


def names_under(root: Path, sources: Iterable[Path | str]) -> list[str]:
    top = os.path.abspath(root)  # noqa: PTH100  (which, unlike resolve, follows no link)
    paths = (x if isinstance(x, str) else os.path.abspath(x) for x in sources)  # noqa: PTH100
    inside = (x[len(top) + 1 :] if x.startswith(top + os.sep) else x for x in paths)
    return [
        (os.path.relpath(x, top) if x[:1] == os.sep else x).replace(os.sep, "/") for x in inside
    ]


def learnt_under(root: Path, record: SplitRecord, present: Iterable[str]) -> list[str]:
    """The record's learnt images by their paths from `root`, whose own images are `present`.

    Where its data is gone, or it names none, a folder with the same names is taken to be that.
    """
    if record.root is not None and Path(record.root).is_dir():
        if Path(record.root) == root.resolve():
            return record.learnt
        return names_under(root.resolve(), (Path(record.root, x) for x in record.learnt))
    here = set(present)
    shared = [name for name in record.learnt if name in here]
    if not shared or len(shared) < _MOST_OF_THEM * len(record.learnt):
        return []
    digests = set(record.digests)
    if digests and not any(digest_of(root / name) in digests for name in shared):
        return []
    return record.learnt


def seen_by(
    records: Iterable[SplitRecord],
    root: Path,
    files: Mapping[str, Path | None],
    present: Collection[str],
    groups: Groups | None = None,
) -> set[str]:
    """Those of the images in `files` that were learnt from, or are related to one that was."""
    learnt: set[str] = set()
    digests: set[str] = set()
    for record in records:
        learnt.update(learnt_under(root, record, present))
        digests.update(record.digests)
    seen = learnt & files.keys()
    if digests:
        rest = ((name, file) for name, file in files.items() if file and name not in seen)
        seen.update([name for name, file in rest if digest_of(file) in digests])
    relations = Relations({**{x: root.resolve() / x for x in learnt}, **files}, groups)
    return seen.union(relations.twins([x for x in files if x not in seen], sorted(learnt)))
