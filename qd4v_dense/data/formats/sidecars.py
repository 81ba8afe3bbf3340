"""What the formats share that give each image a file of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.decoding.survey import check_each
from qd4v_core.data.finding.finder import Finder, before_upload
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.pairing import Paired, Pairing, pair_files
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.records import Labelled, Reading


class Sidecars(NamedTuple):
    """Paired and split, but not yet parsed. `read` takes a file and its image."""

    splits: Mapping[str, Sequence[Paired]]
    pairing: Pairing
    read: Callable[[Path, Path], Labelled]

    def parsed(self, strictly: bool = True) -> Reading:
        """An image with no file has no boxes. Not `strictly`, a broken file keeps its image."""

        def one(item: tuple[str, Paired]) -> Labelled:
            image, file = item[1]
            if file is None:
                return Labelled(image, image, None, [])
            try:
                return self.read(file, image)
            except InputError:
                if strictly:
                    raise
                return Labelled(image, file, None, [], finished=True)

        found: dict[str, list[Labelled]] = {}
        items = [(split, pair) for split, pairs in self.splits.items() for pair in pairs]
        for (split, _), labelled in check_each(items, one, "Reading labels"):
            found.setdefault(split, []).append(labelled)
        return Reading(found, self.pairing.accounted_for())


def pair_format(tree: Tree, key: str, suffix: str) -> Pairing:
    """With the files in that format, and those that may be such files, damaged or empty."""
    if not tree.in_format(key):
        return pair_files(tree.images(), [])
    files = [
        file for file in tree.files(suffix) if tree.label_files.get(file, key) in (key, "unknown")
    ]
    return pair_strays(tree, pair_files(tree.images(), files), _uploaded_name)


def pair_strays(tree: Tree, pairing: Pairing, name_in: Callable[[Path], str | None]) -> Pairing:
    """Gives the files with no image to the images with no file that `name_in` them says."""
    waiting = [file for file in pairing.images if file.path not in pairing.labels]
    if not (pairing.strays and waiting):
        return pairing
    finder = Finder(tree.root, waiting)
    labels = dict(pairing.labels)
    for file in pairing.strays:
        name = name_in(file.path)
        if name and (image := finder(name, file.place.split, file.path.parent)):
            labels.setdefault(image, file)
    paired = set(labels.values())
    return replace(pairing, labels=labels, strays=[x for x in pairing.strays if x not in paired])


def _uploaded_name(path: Path) -> str | None:
    return path.stem if before_upload(path.stem) != path.stem else None
