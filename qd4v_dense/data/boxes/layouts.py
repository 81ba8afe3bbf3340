"""Finds which format a data set's boxes or shapes are in, and reads them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qd4v_core.data.finding.parts import joined_splits, parts_of
from qd4v_core.data.finding.places import File, Place
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.labels import formats
from qd4v_core.data.labels.label_files import identify
from qd4v_core.data.labels.unread import refuse_format
from qd4v_core.errors import some
from qd4v_core.progress import log
from qd4v_dense.data.boxes.empty_images import without_unlabelled
from qd4v_dense.data.boxes.read_as import AUTO, EITHER, ReadAs
from qd4v_dense.data.boxes.records import Labelled, Reading
from qd4v_dense.data.boxes.scribbles import read_scribbles
from qd4v_dense.data.formats import box_tables, coco, cvat, label_studio, labelme, via, voc, yolo
from qd4v_dense.data.formats.documents import Parse, read_documents
from qd4v_dense.data.formats.sidecars import Sidecars

_SIDECARS: dict[str, Callable[[Tree, Sequence[str], ReadAs], Sidecars | None]] = {
    "voc": voc.find,
    "labelme": labelme.find,
    "yolo": yolo.find,
}
_DOCUMENTS: dict[str, Parse] = {
    "coco": coco.parse,
    "cvat": cvat.parse,
    "via": via.parse,
    "label_studio": label_studio.parse,
    "csv": box_tables.parse,
}
_NEEDED_FILES = {"voc": "XML file", "labelme": "JSON file"}
# Where several are there, the first is read.
FORMATS = ("voc", "coco", "labelme", "yolo", "cvat", "via", "label_studio", "csv")
OUTLINED = FORMATS[1:-1]
TAGGED = ("labelme", "cvat", "via", "label_studio")


@dataclass(frozen=True)
class BoxData:
    """`rule` is how this data set is scored, ``voc07`` or ``coco``, and `files` were read."""

    splits: dict[str, list[Labelled]]
    layout: str
    rule: str
    files: set[Path]

    @property
    def items(self) -> list[Labelled]:
        return [item for split in self.splits.values() for item in split]

    def class_names(self) -> list[str]:
        return sorted({box.name for item in self.items for box in item.boxes})


def read_annotations(
    tree: Tree,
    source: Path,
    keys: Sequence[str],
    wanted: Sequence[str],
    parse: bool = True,
    keypoints: bool = False,
    scribbles: bool | str = False,
    read_as: ReadAs = AUTO,
) -> BoxData | None:
    """Each folder in the first format of `keys` that it has. `source` is the root, or one file.

    Without `parse`, only the splits are wanted, so mistakes in the shapes do not matter.
    """
    if not parse:
        read_as = read_as._replace(coordinates=EITHER)
    if source.is_file():
        keys = [_format_of(source, keys)]

    def read_part(part: Tree) -> BoxData | None:
        for key in keys:
            reading = _read(part, source, key, wanted, parse, keypoints, read_as)
            if reading is None:
                continue
            log.info(f"Reading {source} as {formats.FORMATS[key].title}.")
            rule = "voc07" if key == "voc" and voc.is_2007(part) else "coco"
            splits = _less_passed_over(reading.splits, tree)
            splits = read_scribbles(splits, scribbles) or splits
            splits = without_unlabelled(splits, read_as.empty_images, _NEEDED_FILES.get(key, ""))
            data = BoxData(splits, key, rule, reading.files)
            _warn_of_unused(data.items, cvat.POSES if keypoints and key == "cvat" else ())
            return data
        return None

    found = [data for data in map(read_part, parts_of(tree, keys)) if data is not None]
    if len(found) < 2:
        return found[0] if found else None
    files = {path for data in found for path in data.files}
    return replace(found[0], splits=joined_splits([data.splits for data in found]), files=files)


def _less_passed_over(splits: dict[str, list[Labelled]], tree: Tree) -> dict[str, list[Labelled]]:
    """A file of labels may list images that ``--images`` leaves out."""
    kept = {k: [x for x in own if x.image not in tree.passed_over] for k, own in splits.items()}
    return {split: items for split, items in kept.items() if items}


def _format_of(path: Path, keys: Sequence[str]) -> str:
    found = identify(path)
    # Damaged JSON goes to COCO's reader, which says what is wrong with it.
    key = (
        "coco" if found == "keypoints" or (not found and path.suffix.lower() == ".json") else found
    )
    if key is None or key not in keys or key not in _DOCUMENTS:
        raise refuse_format(path, found)
    return key


def _read(
    tree: Tree,
    source: Path,
    key: str,
    wanted: Sequence[str],
    parse: bool,
    keypoints: bool,
    read_as: ReadAs,
) -> Reading | None:
    if key in _SIDECARS:
        found = _SIDECARS[key](tree, wanted, read_as)
        return None if found is None else found.parsed(strictly=parse)
    parser = _DOCUMENTS[key]
    if key == "csv":
        parser = partial(box_tables.parse, coordinates=read_as.coordinates)
    if source.is_file():
        file = File(source.absolute(), Place(tree.root))
        return read_documents(tree, [file], parser, wanted, alone=True)
    files = coco.find_files(tree, keypoints) if key == "coco" else tree.in_format(key)
    return read_documents(tree, files, parser, wanted) if files else None


def _warn_of_unused(items: Sequence[Labelled], used: Sequence[str]) -> None:
    if kinds := Counter(kind for item in items for kind in item.unused if kind not in used):
        first = next(item for item in items if kinds.keys() & set(item.unused))
        counted = some([f"{kind} ({count})" for kind, count in kinds.items()])
        log.warning(
            f"Left out the shapes that enclose no area or are not read: {counted}, such as in "
            f"{first.image.name}."
        )
