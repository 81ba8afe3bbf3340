"""Finds what kind of data set it is, reads all of it, and gathers everything that is wrong."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.frames import DRAWN_ON
from qd4v_core.data.decoding.survey import in_two_splits, warn_of_darkness
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.labels.label_files import identify
from qd4v_core.data.labels.unread import foreign_labels
from qd4v_core.data.relations import look_alikes
from qd4v_core.errors import (
    InputError,
    NoLabelsError,
    ProblemsError,
    Section,
    all_at_once,
    apart,
    did_you_mean,
    report_problems,
    require,
    some,
)
from qd4v_core.progress import held_back, log, quietly
from qd4v_core.storage.outputs import Outputs
from qd4v_dense.data.boxes.data import read_boxes
from qd4v_dense.data.boxes.layouts import FORMATS, TAGGED
from qd4v_dense.data.boxes.read_as import DETECTOR_CHOICES, KEYS, ReadAs
from qd4v_dense.data.masks.data import SETTINGS
from qd4v_tools.checking import contents
from qd4v_tools.checking.contents import Contents
from qd4v_tools.checking.report import write_report
from qd4v_tools.tasks import TASKS, options_of

_LAYOUT = "QD4V.DATA.LAYOUT"
_READOUTS = {"table", "arrays"}  # as single files
_IMAGES = ("images", *(entry.keys["images"] for entry in TASKS.values() if "images" in entry.keys))
_MASKS = ("masks", "dataset.masks")
_OPTIONS = (
    *(f"dataset.{key}" for key in SETTINGS),
    *(f"dataset.split_names.{split}" for split in SPLITS),
    *(_LAYOUT, "targets", "task", *DETECTOR_CHOICES, *_IMAGES, *_MASKS),
)


def check_data(
    data: str,
    out: Path | None,
    task: str | None,
    flags: Mapping[str, Any],
    cfg_options: Mapping[str, Any],
) -> dict[str, Any]:
    """`flags` are as `tasks.given` gives them."""
    drawn_on = flags.get("drawn_on", "auto")
    bands = flags.get("bands")
    for_masks = {x: flags[x] for x in ("classes", "ignore_index") if x in flags}
    patterns = {x: flags[x] for x in ("images", "masks") if x in flags}
    options = options_of("segmenter", for_masks, cfg_options) | patterns
    for key in options:
        if key not in _OPTIONS:
            raise InputError(f"The option {key} is not one for data.{did_you_mean(key, _OPTIONS)}")
    layout = options.get(_LAYOUT, "auto")
    require(layout in ("auto", *FORMATS), _LAYOUT, layout, " or ".join(FORMATS))
    ReadAs.of_options(options)
    require(drawn_on in DRAWN_ON, "--drawn-on", drawn_on, "auto, upright or stored")

    name = folder_in(data).resolve().name
    outputs = Outputs(out or Path("runs", "check", name), ["check.json", "check.html"])

    tasks, posed = _tasks(data, task, options)
    for attempt in tasks:
        found = None
        problems: list[Section] = []
        try:
            with held_back(NoLabelsError) as records, all_at_once():
                if posed and attempt != "detection":
                    contents.check_keypoints(Path(data), _patterns(options), attempt == "readout")
                found = _read(data, attempt, tasks, options, drawn_on, bands)
                heading = "These images are in two splits. Remove one of each:"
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
    said = [record for record in records if record.levelno >= logging.INFO]
    result = write_report(outputs, name, found, said, problems, alike)
    if problems:
        raise ProblemsError(problems)
    if count := len(result["warnings"]):
        what = "warning" if count == 1 else f"{count} warnings"
        log.info(f"Nothing stops a run, but read the {what}:")
        log.info("\n".join(f"  {warning}" for warning in result["warnings"]))
    else:
        log.info("No problems.")
    return result


def folder_in(data: str) -> Path:
    """Of a ``--data`` that may be ``NAME=DIR``. A path that exists is taken whole."""
    return Path(data if Path(data).exists() else data.split("=", 1)[-1])


def task_of(data: str, options: Mapping[str, Any]) -> str:
    """The first that has labels in the data. Its own reader then says what is wrong with them."""
    tasks = [task for task in _tasks(data, None, options)[0] if task != "pretraining"]
    for task in tasks[:-1]:
        with suppress(NoLabelsError), quietly(), apart() as problems:
            if task == "segmentation":
                contents.open_masks(_dataset_section(data, options), or_boxes=True)
            else:
                read_boxes(Path(data), patterns=_patterns(options))
            problems.clear()
            return task
    return tasks[-1]


def _tasks(data: str, task: str | None, options: Mapping[str, Any]) -> tuple[list[str], bool]:
    """Those to try, in turn, and whether COCO's keypoints were among what decided that."""
    path = Path(data)
    if task is not None:
        return [task], False
    if any(key.startswith(("dataset.", "masks")) for key in options.keys() - KEYS):
        return ["segmentation"], False
    if options.keys() & {_LAYOUT, "QD4V.DATA.IMAGES", *DETECTOR_CHOICES}:
        return ["detection"], False
    if not path.exists() or options.keys() & {"targets", "task"}:
        return ["readout"], False  # NAME=DIR
    if path.is_dir():
        keys = set(Tree(path, patterns=_patterns(options)).label_files.values())
    else:
        keys = {identify(path) or ("coco" if path.suffix.lower() == ".json" else "table")}
    if ("keypoints" in keys and "coco" not in keys) or (path.is_file() and keys & _READOUTS):
        return ["readout"], "keypoints" in keys
    tasks = ["segmentation", "detection"]
    if path.is_dir():
        tasks += ["readout", "pretraining"]
    elif keys.intersection(TAGGED):
        tasks.append("readout")
    return tasks, "keypoints" in keys


def _read(
    data: str,
    task: str,
    tried: Sequence[str],
    options: Mapping[str, Any],
    drawn_on: str,
    bands: Bands | None,
) -> Contents:
    patterns = _patterns(options)
    if task == "segmentation":
        settings = {"drawn_on": drawn_on, "bands": bands, **_dataset_section(data, options)}
        return contents.of_segmentation(settings, or_boxes="detection" in tried)
    if task != "pretraining" and patterns.masks:
        raise InputError(f"--masks is not for {task}. Leave it out.")
    if task == "detection":
        layout = options.get(_LAYOUT, "auto")
        read_as = ReadAs.of_options(options)
        return contents.of_detection(Path(data), patterns, layout, drawn_on, bands, read_as)
    if task == "readout":
        targets = options.get("targets", [])
        kind = options.get("task", "auto")
        require(isinstance(targets, list), "targets", targets, "a list of columns")
        columns = [str(name) for name in targets]
        return contents.of_readout(data, patterns, columns, kind, drawn_on, bands)
    tree = Tree(Path(data), patterns=patterns)
    if len(tried) > 1 and (foreign := foreign_labels(tree)):
        raise NoLabelsError(f"{foreign}\nTo check only its images, pass --task pretraining.")
    return contents.of_images(tree, bands, asked=len(tried) == 1)


def _patterns(options: Mapping[str, Any]) -> Patterns:
    """From the flags, or else from any training command's keys."""

    def first(keys: Sequence[str]) -> str | None:
        return next((str(options[key]) for key in keys if options.get(key)), None)

    return Patterns(first(_IMAGES), first(_MASKS))


def _dataset_section(data: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """As train-seg merges its options into a config."""
    section: dict[str, Any] = {}
    for key in (key for key in options if key.startswith("dataset.")):
        name, _, inner = key.removeprefix("dataset.").partition(".")
        earlier = section.get(name) if isinstance(section.get(name), Mapping) else None
        section[name] = {**(earlier or {}), inner: options[key]} if inner else options[key]
    patterns = _patterns(options)
    return {**section, "root": data, "images": patterns.images, "masks": patterns.masks}


def _remark_on(found: Contents) -> list[str]:
    """Gives the look-alikes."""
    splits = list(found.seen)
    if not found.classes:
        log.info("These images are checked for pre-training, which needs no labels.")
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
            f"{len(alike)} images look like one in another split: {some(alike, 10)}. "
            "Training leaves out those that would flatter its score."
        )
    return alike
