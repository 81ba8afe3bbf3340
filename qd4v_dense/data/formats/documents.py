"""What the formats share that label many images in one file: finding those, and their splits."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.places import File
from qd4v_core.data.finding.results import is_prelabel, is_unedited
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS, split_in
from qd4v_core.data.lists import find_lists
from qd4v_core.data.splits import assign_splits, is_held_back, leave_out, settle_labelled
from qd4v_core.errors import InputError, report_problems
from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import Box, Labelled, Reading


class Entry(NamedTuple):
    """An image as a file names it, with its `split` if the file states one. See `Labelled`.

    `task` tells apart the batches that one file holds.
    """

    name: str
    size: tuple[int, int] | None
    boxes: list[Box]
    split: str | None = None
    relative: bool = False
    tags: Sequence[str] = ()
    unused: Sequence[str] = ()
    poses: Sequence[Box] = ()
    strokes: Sequence[Box] = ()
    finished: bool = False
    task: str = ""

    def labelled(self, image: Path, source: Path, position: int) -> Labelled:
        return Labelled(
            image,
            source,
            self.size,
            self.boxes,
            relative=self.relative,
            tags=self.tags,
            unused=self.unused,
            poses=self.poses,
            strokes=self.strokes,
            finished=self.finished,
            batch=f"{source} {self.task}",
            position=position,
        )


Parse = Callable[[Path, Finder], Iterable[Entry]]


def read_documents(
    tree: Tree, files: Sequence[File], parse: Parse, wanted: Sequence[str], alone: bool = False
) -> Reading:
    """Files that label different images are joined. One that the user named, `alone`, is all
    train unless it has a train split and another.
    """
    named = {file: split_in(file.path.stem) or file.place.split for file in files}
    has_train = "train" in named.values()
    prelabels = {file.path for file in files if len(files) > 1 and is_unedited(file.path)}
    # What comes later gives way: a file with no split to the splits, and pre-labels to any other.
    order = sorted(files, key=lambda x: (x.path in prelabels, has_train and not named[x]))
    finder = Finder(tree.root, tree.files(*IMAGES))
    items: dict[Path, Labelled] = {}
    hints: dict[Path, str | None] = {}
    stated: dict[Path, str] = {}
    repeats = []
    for file in order:
        path, place = file
        hint = named[file]
        if hint not in (None, *wanted) and not alone:
            continue
        # Frames are often unpacked into a folder with the name of their file of labels.
        near = path.with_suffix("") if path.with_suffix("").is_dir() else path.parent
        is_loose = has_train and not hint and not is_prelabel(path)
        if is_loose and is_held_back(os.path.relpath(path, tree.root)):
            del named[file]
            continue
        entries = list(parse(path, finder))
        if is_loose:
            listed = {finder(entry.name, None, near) for entry in entries}
            finder.problems = []
            if listed == {None} or not listed.isdisjoint(items):  # as a file of all the labels does
                del named[file]
                continue
        for position, entry in enumerate(entries):
            split = entry.split or hint
            if (image := finder(entry.name, split, near)) is None:
                continue
            if (rival := items.get(image)) is not None:
                if path in prelabels:
                    continue
                if rival.source != path and hints[image] == split:
                    raise InputError(
                        f"{rival.source} and {path} could both be the {split or 'train'} split. "
                        "Move one away, or put train, val and test in the files' names."
                    )
                roles = (hints[image] or "train", split or "train")
                repeats.append(f"{image}: in {roles[0]} and again in {roles[1]}")
            items[image] = entry.labelled(image, path, position)
            hints[image] = split
            if split and (entry.split or split != place.split):
                stated[image] = split
        heading = f"{path} lists images that cannot be found. Add or unlist:"
        report_problems(heading, list(dict.fromkeys(finder.problems)))
        finder.problems = []
    report_problems("An image may be listed only once. Remove one listing of each:", repeats)

    candidates = {file.path: file for file in tree.images()} | {x: finder.files[x] for x in items}
    images = [x.in_split(hints.get(x.path) or x.place.split) for x in candidates.values()]
    lists = {} if len(stated) == len(items) else find_lists(tree)
    assigned = assign_splits(tree.root, images, lists, stated)
    splits = settle_labelled(assigned, items, alone)
    if not alone and {None, *wanted} >= set(named.values()):
        lacking = [x for x, own in assigned.items() if x not in items and own in (None, *wanted)]
        others = " or the like" if len(named) > 1 else ""
        leave_out(lacking, f"no entry in {files[0].path.name}{others}")
    if alone and len(set(splits.values())) > 1:
        log.info(f"The images of {files[0].path} keep their splits.")
    found = {name: [items[x] for x in sorted(splits) if splits[x] == name] for name in SPLITS}
    kept = {name: own for name, own in found.items() if own and (name in wanted or alone)}
    return Reading(kept, {file.path for file in named})
