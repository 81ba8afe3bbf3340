"""Keeps a work directory off the data. Readers skip a run, and so whatever else lies in it."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES, walk
from qd4v_core.data.finding.words import Meaning, meaning
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.runs import MARKER

_LABELS = (".xml", ".json", ".txt", ".csv", ".tsv", ".mat")
_A_COLLECTION = 3  # fewer files than this may be a user's notes and sketches


def require_apart(run: Path, data: Iterable[Path | str | None], resume: bool = False) -> None:
    """`data` has the folders that the command reads, or files such as tables that lie in them."""
    here = run.resolve()
    is_run = (run / MARKER).is_file()
    if is_run and resume:
        return
    given = [Path(path).resolve() for path in data if path is not None]
    roots = [path.parent if path.is_file() else path for path in given]
    if here in given:
        cause: str | None = "is the data folder"
    else:
        cause = None if is_run else _data_in(here, roots)
    related = any(here.is_relative_to(root) or root.is_relative_to(here) for root in roots)
    if cause is not None and not related:
        log.warning(
            f"The work directory {run} {cause}. They are left as they are, but a command that "
            "reads a folder above will skip them, as it skips all that lies in a run."
        )
    elif cause is not None:
        raise InputError(
            f"The work directory {run} {cause}. A run's files would be mixed with the data, and "
            "later commands skip all that lies in a run. Choose a new folder, such as runs/first."
        )


def _data_in(here: Path, roots: list[Path]) -> str | None:
    named = meaning(here.name)
    if here.parent in roots and (named.split or named.role == "images"):
        return "has the name of a part of the data"
    # A project's folder may hold both the data and the run, but a data set's folder may not.
    below = [x for x in roots if here in x.parents]
    below = [x for x in below if meaning(x.relative_to(here).parts[0]) == Meaning()]

    def first(extensions: tuple[str, ...]) -> list[Path]:
        folders = (x for x in walk(here, extensions) if not any(map(x[0].is_relative_to, below)))
        return list(islice((x / name for x, names in folders for name in names), _A_COLLECTION))

    inside = any(map(here.is_relative_to, roots))
    if len(images := first(IMAGES)) >= (1 if inside else _A_COLLECTION):
        return f"holds images, such as {images[0].relative_to(here)}"
    if inside and len(labels := first(_LABELS)) >= (_A_COLLECTION if named == Meaning() else 1):
        return f"holds what may be labels, such as {labels[0].relative_to(here)}"
    return None
