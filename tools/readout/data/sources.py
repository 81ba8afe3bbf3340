"""From what ``--data`` says to a data set."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.patterns import NO_PATTERNS, Patterns
from qd4v_core.data.finding.tree import Tree, unwrap
from qd4v_core.data.finding.words import SPLITS, split_in
from qd4v_core.data.labels.label_files import identify
from qd4v_core.data.labels.unread import name_unread, refuse_format
from qd4v_core.data.limits import require_classes
from qd4v_core.errors import InputError, NoLabelsError, apart, did_you_mean
from qd4v_core.progress import held_back
from qd4v_dense.data.boxes.layouts import TAGGED, read_annotations
from qd4v_tools.readout.data.catalogue import CATALOGUE, read_named
from qd4v_tools.readout.data.columns import of_rows, of_tags
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.folders import read_class_folders
from qd4v_tools.readout.data.keypoints import read_coco, read_leeds
from qd4v_tools.readout.data.tables import find_tables, read_rows


class Source(NamedTuple):
    """A folder or file, perhaps of a set in the catalogue. As text, ``PATH`` or ``NAME=PATH``."""

    path: Path
    known_as: str | None = None

    @classmethod
    def parse(cls, text: str) -> Source:
        name, equals, path = text.partition("=")
        if not equals or Path(text).exists():
            return cls(Path(text))
        if name not in CATALOGUE:
            raise InputError(
                f"'{name}' is not a known data set.{did_you_mean(name, CATALOGUE)} "
                f"The known ones are {', '.join(CATALOGUE)}."
            )
        return cls(Path(path).expanduser(), name)

    def __str__(self) -> str:
        path = str(self.path.resolve())
        return f"{self.known_as}={path}" if self.known_as else path

    @property
    def name(self) -> str:
        return self.known_as or self.path.resolve().name

    def read(
        self,
        columns: Sequence[str] = (),
        task: str = "auto",
        drawn_on: str = "auto",
        bands: Bands | None = None,
        tree: Tree | None = None,
        crops: bool | None = None,
        patterns: Patterns = NO_PATTERNS,
    ) -> Data:
        """`columns` and `task` are for tables, and `drawn_on` for keypoints. `tree` is the
        folder's, if it has been listed already. `crops` is whether the model that will see these
        images learnt from a crop around each object.
        """
        if self.known_as is not None:
            if patterns.images:
                raise InputError(f"{self.known_as} has a layout of its own. Leave out --images.")
            data = read_named(self.known_as, self.path)
        else:
            data = _recognise(self.path, tree, patterns, columns, task, drawn_on)
        if not data.images:
            raise InputError(f"{self.path} labels no images. Add some.")
        if crops and data.as_crops is not None:
            data = data.as_crops
        if crops is False and data.crops:
            raise InputError(
                f"{self.path} has images with several objects, and the run learnt from whole "
                "images of one. Leave those images out, or train on these data."
            )
        if data.kind == "classes":
            require_classes(len(data.names), "classification", self.path)
        return data if bands is None else data.with_bands(bands)


def _recognise(
    path: Path,
    tree: Tree | None,
    patterns: Patterns,
    columns: Sequence[str],
    task: str,
    drawn_on: str,
) -> Data:
    if not path.exists():
        known = f", or {path}=DIR for that data set" if str(path) in CATALOGUE else ""
        raise InputError(f"{path} does not exist. Pass the folder that holds the data{known}.")
    tree = tree or Tree.around(path, patterns)
    if path.is_file():
        data = _of_file(tree, path, columns, task, drawn_on)
    else:
        data, files = _of_folder(tree, columns, task, drawn_on)
        name_unread(tree, files, masks=False)
    if not tree.passed_over:
        return data
    rows = [row for row, image in enumerate(data.images) if image.source not in tree.passed_over]
    return data.take(rows)


def _of_file(tree: Tree, path: Path, columns: Sequence[str], task: str, drawn_on: str) -> Data:
    if path.suffix == ".mat":
        return read_leeds(path.parent, drawn_on)
    key = identify(path)
    if key in TAGGED and (tagged := _of_tags(tree, path)):
        return tagged[0]
    if key not in (None, "keypoints", "coco", "csv") or path.suffix.lower() in IMAGES:
        raise refuse_format(path, key)
    if path.suffix.lower() == ".json":
        return read_coco(tree, [path.absolute()], drawn_on)
    return of_rows(read_rows(tree, [path.absolute()], alone=True), columns, task)


def _of_folder(
    tree: Tree, columns: Sequence[str], task: str, drawn_on: str
) -> tuple[Data, Collection[Path]]:
    """Also gives the label files that were read."""
    for folder in dict.fromkeys([tree.root, unwrap(tree.root)]):
        if (folder / "joints.mat").is_file():
            return read_leeds(folder, drawn_on), [folder / "joints.mat"]
        if found := [file.path for file in tree.in_format("keypoints")]:
            return read_coco(tree, found, drawn_on), found
        if found := find_tables(tree, folder):
            # Beside a labelling tool's tags, a table of any other name is a list of the files.
            meant = columns or any(x.stem == "labels" or split_in(x.stem) for x in found)
            if not meant and (tagged := _of_tags(tree, tree.root)):
                return tagged
            return of_rows(read_rows(tree, found), columns, task), found
    if tagged := _of_tags(tree, tree.root):
        return tagged
    # Beside class folders, a split list's numbers only repeat them.
    return read_class_folders(tree), tree.named(r"(train|val|test)\w*\.txt")


def _of_tags(tree: Tree, source: Path) -> tuple[Data, Collection[Path]] | None:
    """The classes that a labelling tool gave to whole images, if it gave any."""
    if source.is_dir() and not tree.in_format(*TAGGED):
        return None
    with suppress(NoLabelsError), held_back(NoLabelsError), apart():
        data = read_annotations(tree, source, TAGGED, SPLITS)
        if data is None or not any(item.tags for item in data.items):
            raise NoLabelsError
        rows = ((ImageRef.of(x.image), x.tags, k) for k, own in data.splits.items() for x in own)
        return of_tags(rows, data.items[0].source), data.files
    return None
