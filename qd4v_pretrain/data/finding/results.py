"""Tells the results that commands wrote inside a data folder from the data."""

import os
from collections.abc import Callable
from pathlib import Path

from qd4v_pretrain.core.ownership import OUTPUTS, Record
from qd4v_pretrain.core.runs import MARKER, record_of
from qd4v_pretrain.data.finding.words import meaning

OVERLAYS = "overlays"
DATA_SET = "data set: "  # and then its format, as a state in the record of a folder


def results_in(folder: Path, on_purpose: bool = False) -> set[Path]:
    """Predicted masks are data where they were put `on_purpose`, as among a data set's labels."""
    record = Record(folder / OUTPUTS).read()
    names = [name for name in record.files if record.owns(name, by_size=True)]
    if names and (on_purpose or _among_labels(folder.absolute())):
        names = [name for name in names if name.startswith(f"{OVERLAYS}/")]
    return {folder / name for name in names}


def data_set_in(folder: Path) -> tuple[set[str], list[Path]]:
    """The formats that ``predict --format`` has written there, and its files but for overlays."""
    record = Record(folder / OUTPUTS).read()
    keys = {state.removeprefix(DATA_SET) for state in record.states if state.startswith(DATA_SET)}
    names = (name for name in record.files if keys and not name.startswith(f"{OVERLAYS}/"))
    return keys, [folder / name for name in names if (folder / name).is_file()]


def results_at_root(folder: Path, is_hidden: Callable[[str], bool]) -> set[Path]:
    """Of the folder that the user named. If it holds nothing else, its results are meant."""
    if os.path.isfile(folder / MARKER):  # noqa: PTH113  (which, unlike Path's, never raises)
        return results_in(folder) | {folder / name for name in record_of(folder).files}
    if not os.path.isfile(folder / OUTPUTS):  # noqa: PTH113
        return set()
    return results_in(folder, on_purpose=holds_only_results(folder, set(), is_hidden))


def holds_only_results(folder: Path, known: set[Path], is_hidden: Callable[[str], bool]) -> bool:
    """Whether it is a run, or holds runs and results and nothing else, as ``runs/`` does."""
    found = False
    try:
        if (folder / MARKER).exists():
            return True
        if (folder / OUTPUTS).exists():
            known = known | results_in(folder)
        with os.scandir(folder) as entries:
            for entry in (x for x in entries if not is_hidden(x.name)):
                path, inner = folder / entry.name, entry.is_dir(follow_symlinks=False)
                if not (holds_only_results(path, known, is_hidden) if inner else path in known):
                    return False
                found = True
    except OSError:  # walking it will say why
        return False
    return found


def _among_labels(folder: Path) -> bool:
    """As ``masks/`` and ``masks/train/`` are, if there is an ``images/`` beside them."""
    homes = (x.parent for x in (folder, folder.parent) if meaning(x.name).role == "labels")
    return any(meaning(x.name).role == "images" for home in homes for x in home.glob("*"))
