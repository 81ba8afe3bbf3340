"""The one place where images get their splits, for every kind of labels and every command.

What a label file states of an image comes first, then split lists, and then folders.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.results import holds_prelabels
from qd4v_core.data.finding.words import Meaning, bare, is_unlabelled, meaning
from qd4v_core.data.fingerprints import size_of
from qd4v_core.data.lists import Lists
from qd4v_core.errors import InputError, report_problems, some
from qd4v_core.progress import log

Assigned = dict[Path, str | None]
FEW_LABELS = 128  # With fewer labelled images, a data folder's others are learnt from too.

_HELD_BACK = re.compile(
    r"(mini)?(val|test|dev)(s|set)?|(valid|eval|testing)\w*|(hold|held)(out)?|unseen", re.I
)


def assign_splits(
    root: Path,
    images: Sequence[File],
    lists: Mapping[Path, Lists],
    stated: Mapping[Path, str] | None = None,
) -> Assigned:
    """None for an image of which nothing says. One that its split's list omits is left out.

    An image answers to the lists that are nearest above it.
    """

    @cache
    def top_of(folder: Path) -> Path | None:
        return next((x for x in (folder, *folder.parents) if x in lists), None)

    owned: dict[Path | None, list[File]] = {}
    for file in images:
        owned.setdefault(top_of(file.path.parent), []).append(file)
    found: Assigned = {}
    for top, files in owned.items():
        if top is None or (stated and all(file.path in stated for file in files)):
            found.update((file.path, file.place.split) for file in files)
        else:
            found.update(_by_lists(root, top, files, lists[top]))
    found.update(stated or {})
    return {file.path: found[file.path] for file in images if file.path in found}


def settle(assigned: Assigned) -> dict[Path, str]:
    """Images with no split are train, unless there is a train split without them."""
    loose = [path for path, split in assigned.items() if split is None]
    if loose and "train" in assigned.values():
        leave_out(loose, "no split")
        return {path: split for path, split in assigned.items() if split is not None}
    return {path: split or "train" for path, split in assigned.items()}


def with_later_rounds(root: Path, assigned: Assigned) -> Assigned:
    """Of images with masks or shapes. Those with no split, as in ``round2/`` beside ``train/``, are
    train too, unless they are held back, or are a copy of the data set before it was divided.
    """
    if "train" not in assigned.values():
        return assigned
    divided = {path.name: path for path, split in assigned.items() if split}

    def is_later(path: Path) -> bool:
        if path.name in divided and size_of(path) == size_of(divided[path.name]):
            return False
        return not is_held_back(os.path.relpath(path.parent, root))

    later = [path for path, split in assigned.items() if split is None and is_later(path)]
    if later:
        log.info(f"{len(later)} images that are in no split are train, such as {later[0]}.")
    return {**assigned, **dict.fromkeys(later, "train")}


def is_held_back(name: str) -> bool:
    """Whether a file or folder is named for scoring, as ``holdout`` and ``minival`` are."""
    return any(map(_HELD_BACK.fullmatch, re.findall("[A-Z]?[a-z]+|[A-Z]+", name)))


def set_aside(path: Path, root: Path) -> bool:
    """Whether it lies in a folder such as ``unlabelled/``."""
    return path.is_relative_to(root) and any(map(is_unlabelled, path.relative_to(root).parts[:-1]))


def settle_labelled(
    assigned: Assigned, labelled: Collection[Path], alone: bool = False
) -> dict[Path, str]:
    """Of the images that a file of labels names. Those with no split are train.

    So are all, if the user named that file `alone` and it has no train split.
    """
    splits = {path: split or "train" for path, split in assigned.items() if path in labelled}
    return dict.fromkeys(labelled, "train") if alone and "train" not in splits.values() else splits


def leave_out(paths: Sequence[Path], cause: str) -> None:
    if paths:
        log.warning(f"Left out {len(paths)} images that have {cause}, such as {paths[0]}.")


def _by_lists(root: Path, top: Path, files: Sequence[File], lists: Lists) -> Assigned:
    in_folders = any(file.place.split for file in files)
    if in_folders:  # which already say how trainval is divided
        lists = lists._replace(files=[x for x in lists.files if "trainval" not in x[0].stem])
    binding = lists.certain and not in_folders
    if lists.rivals:
        clash = f"{lists.rivals[0]} and {lists.rivals[1]} list the same split"
        if binding:
            raise InputError(f"{clash}. Move one away.")
        log.warning(f"{clash}, so no list is used. Move one away.")

    listed, complete, problems = _follow(
        Finder(top, [*lists.passed_over, *files]), lists, in_folders
    )
    heading = f"The split lists of {root} do not fit its images."
    if binding:
        report_problems(f"{heading} Correct them:", problems)
    elif problems:
        log.warning(f"{heading} They count where they do. {some(problems, 3)}")

    apart = _in_sets_of_their_own(top, files, listed)
    found: Assigned = {
        path: listed.get(path, place.split)
        for path, place in files
        if path in listed
        or path in apart
        or not (complete.get(place.split or "train") or (binding and problems))
    }
    if listed:
        names = ", ".join(path.relative_to(root).as_posix() for path, _ in lists.files)
        message = f"The splits are those of {names}."
        if moved := sum(place.split not in (None, found.get(x, place.split)) for x, place in files):
            message += f" For {moved} images they overrule the folder."
        if len(files) > len(found):
            message += f" The {len(files) - len(found)} images in none of them are left out."
        log.info(message)
    return found


def _in_sets_of_their_own(top: Path, files: Sequence[File], listed: Collection[Path]) -> set[Path]:
    """The images that lists were not made for: those of a later round, in a folder of its own."""
    drawn_on = {above for folder in {path.parent for path in listed} for above in folder.parents}
    drawn_on |= {top, *top.parents, *(path.parent for path in listed)}
    # Lists that choose among a folder's data sets may leave one out on purpose.
    choose = any(x.parent == top and meaning(x.name) == Meaning() for x in drawn_on - {top})

    @cache
    def is_apart(folder: Path, role: str | None) -> bool:
        unlisted = [x for x in (folder, *folder.parents) if x not in drawn_on]
        if any(map(holds_prelabels, unlisted)):
            return True
        is_a_set = role == "images" and bool(unlisted) and meaning(unlisted[-1].name) == Meaning()
        if choose or not is_a_set:
            return False
        return unlisted[-1].parent == top and not is_held_back(unlisted[-1].name)

    return {path for path, place in files if is_apart(path.parent, place.role)}


def _follow(
    finder: Finder, lists: Lists, in_folders: bool
) -> tuple[dict[Path, str], dict[str, bool], list[str]]:
    """The listed images' splits, whether all of each split's lines were found, and problems."""
    listed: dict[Path, str] = {}
    complete: dict[str, bool] = {}
    problems: list[str] = []
    entries = lists.read(finder)
    if not all(finder.knows(_name_in(x, finder)) for _, _, lines in entries for x in lines):
        # Lists often hold only what an image's name has in common with its mask's.
        for cut in (bare, lambda stem: stem.rpartition("_")[0]):
            finder.answer_to((cut(file.path.stem), file) for file in finder.files.values())
    for path, split, lines in entries:
        if not lines and not in_folders:
            log.warning(f"{path} lists no images, so there is no {split} split.")
        for name in (_name_in(line, finder) for line in lines):
            image = finder(name, split) if in_folders else finder(name)
            if image is None and in_folders:  # it may lie in another split's folder
                finder.problems.pop()
                image = finder(name)
            if image is not None:
                if listed.get(image, split) != split:
                    problems.append(f"{image}: in {listed[image]} and again in {split}")
                listed[image] = split
        complete[split] = complete.get(split, True) and bool(lines) and not finder.problems
        problems += [f"{path.name}: {problem}" for problem in finder.problems]
        finder.problems.clear()
    return listed, complete, problems


def _name_in(line: str, finder: Finder) -> str:
    """A line may name the annotation in the image's place, or go on to its mask or class."""
    first = re.split(r"[\s,;]", line)[0]
    names = [line, re.sub(r"\.\w{1,4}$", "", line), *line.rsplit(None, 1)[:1], first]
    # In "images/a.jpg masks/a.png" the last name may be an image's too, but the first is meant.
    if first.lower().endswith(IMAGES):
        names.insert(0, first)
    return next((name for name in names if finder.knows(name)), line)
