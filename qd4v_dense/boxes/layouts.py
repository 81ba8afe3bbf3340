"""Finds which format a data set's boxes or polygons are in, and reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qd4v_dense.boxes import coco, labelme, voc, yolo
from qd4v_dense.boxes.records import Labelled
from qd4v_pretrain.errors import report_problems
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.tree import Tree

_READERS = {
    "voc": ("VOC's XML", voc.read_voc),
    "coco": ("COCO's JSON", coco.read_coco),
    "labelme": ("LabelMe's JSON", labelme.read_labelme),
    "yolo": ("YOLO's text files", yolo.read_yolo),
}
FORMATS = tuple(_READERS)
OUTLINED = FORMATS[1:]


@dataclass(frozen=True)
class BoxData:
    """`rule` is how this data set is scored: ``voc07`` or ``coco``."""

    splits: dict[str, list[Labelled]]
    layout: str
    rule: str

    def class_names(self) -> list[str]:
        return sorted({b.name for split in self.splits.values() for x in split for b in x.boxes})


def read_annotations(
    tree: Tree, source: Path, formats: Sequence[str], wanted: Sequence[str]
) -> BoxData | None:
    """In the first of `formats` that is there. `source` is the tree's root, or a file of COCO's."""
    for name in formats:
        title, read = _READERS[name]
        if source.is_file():
            splits = coco.read_file(source) if name == "coco" else None
        else:
            splits = read(tree, wanted)
        if splits is not None:
            log.info(f"Reading {source} as {title}.")
            _report_repeats(splits)
            return BoxData(splits, name, "voc07" if name == "voc" and voc.is_2007(tree) else "coco")
    return None


def _report_repeats(splits: dict[str, list[Labelled]]) -> None:
    owners: dict[Path, str] = {}
    problems = []
    for name, split in splits.items():
        for item in split:
            if item.picture in owners:
                problems.append(f"{item.picture}: in {owners[item.picture]} and again in {name}")
            owners[item.picture] = name
    report_problems("A picture may be listed only once. Remove one listing of each:", problems)
