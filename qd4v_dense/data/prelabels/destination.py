"""The data set that pre-labels are written into: its images, its labels and its split lists."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path, PurePosixPath

from qd4v_core.data.decoding.texts import read_json, read_xml
from qd4v_core.data.finding.files import IMAGES, same_spelling
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.parts import MASKS, kinds_of_labels
from qd4v_core.data.finding.places import Place
from qd4v_core.data.finding.results import is_unedited, lies_as_labels
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import Meaning, meaning
from qd4v_core.data.labels import formats
from qd4v_core.data.limits import DATA_SET_MB
from qd4v_core.data.lists import find_lists
from qd4v_core.data.pairing import pair_files
from qd4v_core.errors import InputError, some
from qd4v_core.runs import MARKER
from qd4v_core.storage.ownership import OUTPUTS, Record
from qd4v_dense.data.boxes.layouts import FORMATS, OUTLINED
from qd4v_dense.data.formats.sidecars import pair_format
from qd4v_dense.data.prelabels.origin import Origin

_SUFFIXES = {"yolo": ".txt", "voc": ".xml", "labelme": ".json"}
# In the order in which training looks for them.
_FOR_DETECTORS = (*FORMATS, MASKS)
_FOR_SEGMENTERS = tuple(dict.fromkeys((MASKS, *OUTLINED, *FORMATS)))


def takes_labels(out: Path) -> bool:
    """Whether plain masks that are written there are a data set's labels, or soon will be.

    A folder with a name like ``masks`` may get its images later, unless it lies among runs.
    """
    if lies_as_labels(out):
        return True
    folder = _absolute(out)
    if meaning(folder.name).split and meaning(folder.name).role is None:
        folder = folder.parent
    return meaning(folder.name).role == "labels" and not any(folder.parent.glob(f"*/{MARKER}"))


class Destination:
    """`kind` is the format that will be written, and `images` the folder that its images go in.

    `home` is the data set's own folder, which is `out` unless that is a part such as ``masks/val``.
    Its subfolders with other names, such as ``round1``, are data sets of their own.
    """

    def __init__(
        self, out: Path, kind: str, images: str | None, names: Sequence[str], origin: Origin
    ) -> None:
        self.out, self.kind, self.origin = _absolute(out), kind, origin
        self.home = _home_of(self.out, plain_masks=images is None)
        self.record = Record(self.out / OUTPUTS).read()
        self._images = self.out / (images or "")
        if images is None and self.out.parent == self.home and not meaning(self.out.name).role:
            self._images = self.out if meaning(self.out.name).split else self.home
        self._branches = {name.partition("/")[0] for name in names if not images}
        self._branches.update(self.out.relative_to(self.home).parts[:1])

    @cached_property
    def tree(self) -> Tree | None:
        if not self.home.is_dir():
            return None
        usual = {x.name for x in self.home.iterdir() if meaning(x.name) != Meaning()}
        return Tree(self.home, {*usual, *self._branches, "ImageSets", "splits"})

    def trees_with_class_lists(self, has_labels: bool) -> list[Tree]:
        """Where to look in turn. One round of a data set may go by the list in the folder above."""
        trees = [self.tree] if self.tree else []
        if self.tree and has_labels:
            trees.append(Tree(self.home))
        outer = self.home.parent
        if outer.is_dir() and (has_labels or self.is_training_data(outer)):
            trees.append(Tree(outer, ()))
        return trees

    def is_training_data(self, folder: Path) -> bool:
        return self.origin.holds(folder)

    def is_in_place(self, name: str, source: Path) -> bool:
        return (
            self.image_of(name, source) is not None
            or self.is_training_data(self.out)
            or source.resolve().is_relative_to(self.home.resolve())
        )

    def label_files(self) -> list[Path]:
        """Those in the format that will be written."""
        return [path for path, kind in self._kinds.items() if kind == self.kind]

    @cached_property
    def _kinds(self) -> dict[Path, str]:
        return kinds_of_labels(self.tree, _FOR_DETECTORS) if self.tree else {}

    def require_same_format(self, detects: bool) -> None:
        """Refuse where training would not read the new labels, or would read them instead."""
        if self.tree is None:
            return
        has_images = any(file.path not in self._kinds for file in self.tree.files(*IMAGES))
        kinds = {x: kind for x, kind in self._kinds.items() if has_images or not is_unedited(x)}
        order = _FOR_DETECTORS if detects else _FOR_SEGMENTERS
        read = min(kinds.values(), key=order.index, default=self.kind)
        if read != self.kind:
            example = next(path for path, kind in kinds.items() if kind == read)
            title = read if read == MASKS else formats.FORMATS[read].title
            raise InputError(
                f"{self.home} is labelled with {title}, such as {example}, and one folder is read "
                f"in one format. Pre-label in that format, or {self._elsewhere()}."
            )

    def require_listed(self, names: Sequence[str]) -> None:
        """Split lists are the user's, and leave out the images that they do not name."""
        if self.tree is None:
            return
        lists = find_lists(self.tree, self.kind == MASKS).get(self.home)
        entries = list(lists.read(Finder(self.home, self.tree.files(*IMAGES)))) if lists else []
        train = next((path for path, split, lines in entries if split == "train" and lines), None)
        lines = [line for _, _, own in entries for line in own]
        listed = {_stem(word) for line in lines for word in (line, *line.split()[:1])}
        if train and (unlisted := [name for name in names if _stem(name) not in listed]):
            raise InputError(
                f"{train} lists the training images, and not {some(unlisted, 3)}, whose labels "
                f"would not be read. Add the names to a list first, or {self._elsewhere()}."
            )

    def _elsewhere(self) -> str:
        folders = (self.home / f"round{number}" for number in count(2))
        free = next(folder for folder in folders if not folder.exists())
        return f"choose a folder of its own as --out, such as {free}"

    def image_of(self, name: str, source: Path) -> Path | None:
        if self.tree is None:
            return None
        if _absolute(source) in self._paths:
            return _absolute(source)
        path = self._images / name
        return self._by_key.get(_key(path, self.tree.place_of(path.parent)))

    @cached_property
    def _by_key(self) -> dict[object, Path]:
        files = self.tree.images() if self.tree else []
        return {_key(*file): file.path for file in files if file.path not in self._kinds}

    @cached_property
    def _paths(self) -> Collection[Path]:
        return {file.path for file in self.tree.images()} if self.tree else ()

    def labels_of(self, name: str, source: Path) -> list[Path]:
        image = self.image_of(name, source)
        return [*self._labels.get(image, ()), *self._labels.get(name, ())]

    @cached_property
    def _labels(self) -> dict[Path | str | None, list[Path]]:
        """By the image, or by its name if it has not been put in place yet."""
        found: dict[Path | str | None, list[Path]] = defaultdict(list)
        if (tree := self.tree) is None:
            return found
        if self.kind in (MASKS, *_SUFFIXES):
            if self.kind == MASKS:
                pairing = pair_files(*tree.images_and_masks())
            else:
                pairing = pair_format(tree, self.kind, _SUFFIXES[self.kind])
            return {image: [file.path] for image, file in pairing.labels.items()}
        finder = Finder(self.home, tree.files(*IMAGES))
        for path in self.label_files():
            for name in _names_in(path):
                image = finder(name, None, path.parent)
                if image is not None:
                    found[image].append(path)
                if image is None or path.parent == self.out:
                    found[name].append(path)
        return found


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (a link may be a part of the data set)


def _home_of(out: Path, plain_masks: bool) -> Path:
    home = out
    if plain_masks:
        named = [x for x in (out, *out.parents)[:3] if meaning(x.name).role == "labels"]
        has_images = any(meaning(x.name).role == "images" for x in out.glob("*"))
        home = out if has_images else next(iter(named), out).parent
    while meaning(home.name) != Meaning():
        home = home.parent
    return home


def _key(path: Path, place: Place) -> object:
    return place.split, place.rest, same_spelling(path.stem)


def _stem(line: str) -> str:
    path = PurePosixPath(same_spelling(line).replace("\\", "/"))
    return (path.stem if path.suffix.lower() in IMAGES else path.name).strip()


def _names_in(path: Path) -> list[str]:
    """The images of COCO's JSON or CVAT's XML."""
    if path.suffix.lower() == ".xml":
        return [image.get("name", "") for image in read_xml(path, DATA_SET_MB).findall("image")]
    with suppress(LookupError, TypeError):  # which training reports
        return [str(image["file_name"]) for image in read_json(path)["images"]]
    return []
