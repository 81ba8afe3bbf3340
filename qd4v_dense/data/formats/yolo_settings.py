"""What lies beside YOLO's labels: ``data.yaml`` with the splits and names, or lists of names."""

import os
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from qd4v_core.data import limits
from qd4v_core.data.decoding.texts import mentions, read_lines, read_yaml
from qd4v_core.data.finding.nearest import Nearest
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.lists import Lists
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import Pose, class_name

_NAME_FILES = r"(_?classes|labels|obj)\.txt|.*\.names|_darknet\.labels"

Names = dict[int, str]


class Skeleton(NamedTuple):
    """`names` is by the number of the class, or under None for all. `mirror` is ``flip_idx``."""

    points: int
    columns: int
    names: Mapping[str | None, list[str]] = {}
    mirror: tuple[int, ...] = ()

    def pose(self, label: int, values: list[float]) -> Pose:
        numbered = [str(number + 1) for number in range(self.points)]
        names = self.names.get(str(label)) or self.names.get(None) or numbered
        return Pose(names, values, self.columns, [names[index] for index in self.mirror])


class YoloSettings(NamedTuple):
    """`names` is by the folder of labels, and `folders` has the splits of those of images.

    `skips_missing` is LightlyTrain's setting that an image with no text file is not labelled.
    """

    names: dict[Path, Names | None]
    folders: dict[Path, str]
    lists: dict[Path, Lists]
    skeleton: Skeleton | None
    skips_missing: bool

    def placed(self, file: File) -> File:
        named = (self.folders[x] for x in file.path.parents if x in self.folders)
        return file.in_split(next(named, file.place.split)) if self.folders else file


def read_settings(tree: Tree, label_folders: Collection[Path]) -> YoloSettings:
    """Each YAML file, and each list of names, is for the labels that lie nearest to it."""
    yamls = Nearest(path for path in tree.named(r".*\.ya?ml") if mentions(path, "names"))
    plain = Nearest(tree.named(_NAME_FILES))
    documents: dict[Path, dict[str, Any]] = {}
    names = {}
    said = set()

    @cache
    def listed_in(path: Path) -> Names:
        given = documents[path]["names"] if path in documents else None
        return _names(path, read_lines(path, limits.SMALL_FILE_MB) if given is None else given)

    for folder in sorted(label_folders):
        sources = plain.to(folder)
        if (path := _one_yaml(yamls.to(folder))) is not None:
            if path not in documents:
                documents[path] = _read(path)
            if documents[path].get("names") is not None:
                sources = [path, *(x for x in sources if x.parent in (folder, *folder.parents))]
        chosen, remark = _choose({x: listed_in(x) for x in sources})
        names[folder] = None if chosen is None else listed_in(chosen)
        if remark and remark not in said:
            said.add(remark)
            log.warning(remark)

    folders: dict[Path, str] = {}
    lists = {}
    for path, document in documents.items():
        own, files = _places(path, document)
        folders |= own
        if files:
            lists[path.parent if len(documents) > 1 else tree.root] = Lists(files)
    posed = [document for document in documents.values() if "kpt_shape" in document]
    skips = any(
        str(x.get("skip_if_label_file_missing")).lower() == "true" for x in documents.values()
    )
    return YoloSettings(names, folders, lists, _skeleton(posed[0]) if posed else None, skips)


def _skeleton(document: Mapping[str, Any]) -> Skeleton:
    """What is ill-formed is left empty, since boxes can be read without it."""
    shape, mirror = (_whole_numbers(document.get(key)) for key in ("kpt_shape", "flip_idx"))
    valid = len(shape) == 2 and shape[0] > 0 and shape[1] in (2, 3)
    count, columns = shape if valid else (0, 3)
    names = document.get("kpt_names")
    each = names.items() if isinstance(names, dict) else [(None, names)]
    named = {k: list(map(str, x)) for k, x in each if isinstance(x, list) and len(x) == count}
    return Skeleton(count, columns, named, mirror if sorted(mirror) == [*range(count)] else ())


def _whole_numbers(listed: object) -> tuple[int, ...]:
    if isinstance(listed, list) and all(re.fullmatch("[0-9]{1,4}", str(x)) for x in listed):
        return tuple(map(int, listed))
    return ()


def _one_yaml(paths: list[Path]) -> Path | None:
    paths = [path for path in paths if path.stem.lower() in ("data", "dataset")][:1] or paths
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} both name classes. Call one data.yaml.")
    return paths[0] if paths else None


def _read(path: Path) -> dict[str, Any]:
    if not isinstance(document := read_yaml(path), dict):
        raise InputError(f"{path}: has no keys. Write `names: [first, second]` in it.")
    return document


def _names(path: Path, listed: Any) -> Names:
    try:
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        return {int(number): class_name(name) for number, name in pairs}
    except (ValueError, AttributeError):
        raise InputError(f"{path}: write its names like `names: [first, second]`.") from None


def _choose(sources: Mapping[Path, Names]) -> tuple[Path | None, str]:
    """The first, and what to warn of. Lists that number a class differently are refused."""
    if not sources:
        return None, "No data.yaml or classes.txt names the classes, so they go by number."
    (first, ours), *others = sources.items()
    numbers = {name: number for number, name in ours.items()}
    remark = ""
    for path, theirs in others:
        if any(numbers.get(name, number) != number for number, name in theirs.items()):
            raise InputError(
                f"{first} and {path} give the classes different numbers, and either could be for "
                "the same labels. Remove the one that the labels were not made with."
            )
        if any(ours.get(number, name) != name for number, name in theirs.items()):
            remark = f"{first} and {path} name the classes differently. The first is used."
    return first, remark


def _places(
    path: Path, settings: Mapping[str, Any]
) -> tuple[dict[Path, str], list[tuple[Path, str | None]]]:
    """The splits' folders and lists. Their paths are often another machine's, so the ends count."""
    found: dict[Path, str] = {}
    for split in SPLITS:
        entries = settings.get(split) or (split == "val" and settings.get("valid")) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            parts = [x for x in re.split(r"[\\/\0]", str(entry)[:200]) if x not in ("", ".", "..")]
            ends = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
            if (end := next((x for x in ends if os.path.exists(x)), None)) is not None:  # noqa: PTH110
                found.setdefault(end, split)
            elif parts and split != "test":
                log.warning(f"{path} gives {entry} for {split}, which is not there.")
    lists: list[tuple[Path, str | None]] = [x for x in found.items() if not x[0].is_dir()]
    folders = {end: split for end, split in found.items() if end.is_dir()}
    # One folder for both train and val is no division.
    return (folders if len(set(found.values())) > 1 else {}), lists
