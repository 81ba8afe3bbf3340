"""Tells what commands wrote inside a data folder: labels, which are data, or mere results.

Labels are labels whoever wrote them, so what lies in a data set's place for them is never skipped.
"""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from qd4v_core.data.finding.words import meaning
from qd4v_core.runs import MARKER, record_of
from qd4v_core.storage.ownership import OUTPUTS, Record

OVERLAYS, MAPPED_BACK, VOC_MASKS = "overlays", "mapped_back", "SegmentationClass"
CLASS_LIST = "classes.json"  # of plain masks, which is data where they are
DATA_SET = "data set: "  # and then its format, as a state in the record of a folder
_DRAWINGS = (f"{OVERLAYS}/", "suspects/")
_REPORTS = ("predictions.csv", "suggestions.csv", "suspects.csv", "table.csv")
_LOSSLESS = (".png", ".gif", ".tif", ".tiff", ".bmp")
_MOST_DEPTH = 3  # of a folder of masks under its data set, as in masks/train/day1


def not_data_in(folder: Path, on_purpose: bool = False) -> set[Path]:
    """The overlays, reports and loose masks that commands wrote there.

    Masks are not loose if their folder was named `on_purpose`.
    """
    record = _record_of(folder)
    drawn = {name for name in record.files if name.startswith(_DRAWINGS)}
    others = record.files.keys() - drawn
    masks = {x for x in others if x.endswith(".png") and not x.startswith(f"{VOC_MASKS}/")}
    masks |= others & {CLASS_LIST}
    copies = {name for name in masks if name.startswith(f"{MAPPED_BACK}/")}
    if _has_data_set(record):
        others = masks | others.intersection(_REPORTS)
    if on_purpose:
        others = copies
    elif masks and lies_as_labels(folder):
        others -= masks - copies
    # A file of the user's may since have taken the name of one.
    return {folder / name for name in (*drawn, *filter(record.owns, others))}


def lies_as_labels(folder: Path) -> bool:
    """Whether masks in it would be those of a data set.

    They would in ``masks/`` or ``masks/train/`` beside ``images/``. So they would in a folder of
    any name that is alone with ``images/``, or that lies beside it and holds masks of the user's.
    """
    folder = Path(os.path.abspath(folder))  # noqa: PTH100  (masks/ may be a link)
    for branch in (folder, *folder.parents)[:_MOST_DEPTH]:
        if meaning(branch.name).role == "labels" and any(map(_is_for_images, _in(branch.parent))):
            return True
    ours = {name.partition("/")[0] for name in _record_of(folder).files}
    inside = [path for path in _in(folder) if path.name not in ours]
    if inside and all(map(_is_for_images, inside)):
        return True
    beside = [path for path in _in(folder.parent) if path != folder]
    if not any(map(_is_for_images, beside)):
        return False
    return all(map(_is_for_images, beside)) or any(x.suffix in _LOSSLESS for x in inside)


def _in(folder: Path) -> list[Path]:
    return list(folder.glob("[!.]*"))


def _is_for_images(path: Path) -> bool:
    return meaning(path.name).role == "images" and path.is_dir()


def holds_prelabels(folder: Path) -> bool:
    """Whether ``predict`` has written labels with this folder as its ``--out``."""
    return _has_data_set(_record_of(folder))


def is_prelabel(path: Path) -> bool:
    """Whether ``predict`` wrote this file as labels. It may have been corrected since."""
    return _recorded(path) is not None


def is_unedited(path: Path) -> bool:
    """Whether it is a pre-label that is still as ``predict`` wrote it."""
    found = _recorded(path)
    return found is not None and found[0].owns(found[1])


def _recorded(path: Path) -> tuple[Record, str] | None:
    if path.suffix == ".jpg":  # an overlay, or a video's frame
        return None
    for folder in path.absolute().parents:
        record = _record_of(folder)
        if _has_data_set(record) and (name := record.name_of(path)) and name in record.files:
            return record, name
    return None


def _has_data_set(record: Record) -> bool:
    return any(state.startswith(DATA_SET) for state in record.states)


def _record_of(folder: Path) -> Record:
    path = folder.absolute() / OUTPUTS
    try:
        status = path.stat()
    except OSError:
        return Record(path)
    return _read(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=32)
def _read(path: Path, *_version: int) -> Record:
    return Record(path).read()


def not_data_at_root(folder: Path, is_hidden: Callable[[str], bool]) -> set[Path]:
    """Of the folder that the user named. If it holds nothing else, its results are meant."""
    if os.path.isfile(folder / MARKER):  # noqa: PTH113  (which, unlike Path's, never raises)
        return not_data_in(folder) | {folder / name for name in record_of(folder).files}
    results = not_data_in(folder)
    if results and holds_only_results(folder, results, is_hidden):
        return not_data_in(folder, on_purpose=True)
    return results


def holds_only_results(folder: Path, known: set[Path], is_hidden: Callable[[str], bool]) -> bool:
    """Whether it is a run, or holds runs and results and nothing else, as ``runs/`` does."""
    found = False
    try:
        if (folder / MARKER).exists():
            return True
        if (folder / OUTPUTS).exists():
            known = known | not_data_in(folder)
        with os.scandir(folder) as entries:
            for entry in (x for x in entries if not is_hidden(x.name)):
                path = folder / entry.name
                if entry.is_dir(follow_symlinks=False):
                    found = holds_only_results(path, known, is_hidden)
                else:
                    found = path in known
                if not found:
                    return False
    except OSError:  # walking it will say why
        return False
    return found
