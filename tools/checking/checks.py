"""Finds what kind of data set it is, reads all of it, and gathers everything that is wrong."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qd4v_dense.boxes.coco import has_keypoints
from qd4v_dense.boxes.layouts import FORMATS
from qd4v_dense.masks.data import SETTINGS
from qd4v_pretrain.errors import (
    InputError,
    NoLabelsError,
    ProblemsError,
    Section,
    all_at_once,
    did_you_mean,
    report_problems,
    require,
    some,
)
from qd4v_pretrain.progress import held_back, log
from qd4v_pretrain.reading.frames import require_drawn_on
from qd4v_pretrain.reading.survey import in_two_splits, look_alikes, warn_of_darkness
from qd4v_pretrain.reading.tree import Tree
from qd4v_tools.checking import contents
from qd4v_tools.checking.contents import Contents
from qd4v_tools.checking.report import write_report

_LAYOUT = "QD4V.DATA.LAYOUT"
_OPTIONS = (*(f"dataset.{key}" for key in SETTINGS), _LAYOUT, "targets", "task")


def check_data(
    data: str, out: Path | None, task: str | None, options: Mapping[str, Any], drawn_on: str
) -> dict[str, Any]:
    for key in options:
        if key not in _OPTIONS:
            raise InputError(f"The option {key} is not one for data.{did_you_mean(key, _OPTIONS)}")
    layout = options.get(_LAYOUT, "auto")
    require(layout in ("auto", *FORMATS), _LAYOUT, layout, " or ".join(FORMATS))
    require_drawn_on("--drawn-on", drawn_on)

    tasks = _tasks(data, task, options)
    for attempt in tasks:
        found, problems = None, list[Section]()
        try:
            with held_back(NoLabelsError) as records, all_at_once():
                found = _read(data, attempt, options, drawn_on)
                heading = "These pictures are in two splits. Remove one of each:"
                report_problems(heading, in_two_splits(found.seen))
                alike = _remark_on(found)
        except NoLabelsError:
            if attempt == tasks[-1]:
                raise
            continue
        except ProblemsError as error:
            if found is None:
                raise
            problems += error.sections
        break
    assert found is not None
    notes = [record.getMessage() for record in records if record.levelno >= logging.INFO]
    name = Path(data.rpartition("=")[2]).resolve().name
    result = write_report(out or Path("runs", "check", name), name, found, notes, problems, alike)
    if problems:
        raise ProblemsError(problems)
    log.info("No problems.")
    return result


def _tasks(data: str, task: str | None, options: Mapping[str, Any]) -> list[str]:
    """Those to try, in turn."""
    path = Path(data)
    if task is not None:
        return [task]
    if any(key.startswith("dataset.") for key in options):
        return ["segmentation"]
    if _LAYOUT in options:
        return ["detection"]
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() == ".json")):
        return ["readout"]  # NAME=DIR, or a table
    of_coco = [path] if path.is_file() else [x.path for x in Tree(path).files(".json")][:6]
    if of_coco and all(map(has_keypoints, of_coco)):
        return ["readout"]
    return ["segmentation", "detection", *(["readout", "pretraining"] * path.is_dir())]


def _read(data: str, task: str, options: Mapping[str, Any], drawn_on: str) -> Contents:
    if task == "segmentation":
        section = {k.removeprefix("dataset."): x for k, x in options.items() if "dataset." in k}
        return contents.of_segmentation({"drawn_on": drawn_on, **section, "root": data})
    if task == "detection":
        return contents.of_detection(Path(data), options.get(_LAYOUT, "auto"), drawn_on)
    if task == "readout":
        targets, kind = options.get("targets", []), options.get("task", "auto")
        require(isinstance(targets, list), "targets", targets, "a list of columns")
        return contents.of_readout(data, [str(name) for name in targets], kind, drawn_on)
    return contents.of_pictures(Path(data))


def _remark_on(found: Contents) -> list[str]:
    """Gives the look-alikes."""
    splits = list(found.seen)
    if not found.classes:
        log.info("These pictures have no labels, and serve for pre-training.")
    if "train" not in splits:
        log.warning("There is no train split, so this serves only for `qd4v evaluate`.")
    elif len(splits) < 3 and found.classes:
        log.info("Training will set seeded parts of train aside, in place of the missing splits.")
    for split, counts in found.counts.items():
        if absent := [name for name, n in zip(found.classes, counts, strict=True) if not n]:
            log.warning(f"Absent from {split}: {some(absent)}.")
    warn_of_darkness([seen for split in found.seen.values() for seen in split])
    if alike := look_alikes(found.seen):
        log.warning(
            f"{len(alike)} pictures look like one in another split, which flatters the score: "
            f"{alike[0]}."
        )
    return alike
