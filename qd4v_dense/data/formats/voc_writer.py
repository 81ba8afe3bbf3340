"""Writes Pascal VOC's folders: XML for boxes, or a PNG file for each mask."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from qd4v_core.data.finding.parts import MASKS
from qd4v_core.data.finding.results import VOC_MASKS, is_prelabel
from qd4v_core.errors import InputError, raise_problems, some
from qd4v_core.prediction.results import Legend
from qd4v_core.prediction.writer import Encoded, Entries, Named, Writer, renamed
from qd4v_dense.data.masks.drawing import Palette, default_palette
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.values import code_of, rgb_of
from qd4v_dense.data.prelabels.destination import Destination
from qd4v_dense.data.prelabels.masks import MaskValues, class_list_of, values_in
from qd4v_dense.data.prelabels.shapes import (
    DESCRIPTION,
    add,
    as_xml,
    background_of,
    require_text,
    shapes_of,
)
from qd4v_dense.inference.results import DetectionResult, SegmentationResult

_LABEL_MAP = "labelmap.txt"
_BLACK = (0, 0, 0)


class _Voc(Writer):
    """CVAT imports only the images that a list names. Its ``default.txt`` gives them no split."""

    key, image_folder = "voc", "JPEGImages"
    listed_in: str

    def _choose_list(self, place: Destination) -> None:
        name = f"ImageSets/{self.listed_in}/default.txt"
        self.shared = name if place.record.is_free(name) else None

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        return ((f"{stem}.jpg", None) for stem in path.read_text("utf-8").split("\n") if stem)

    def finish(self, entries: Entries) -> Iterable[str]:
        return dict.fromkeys(f"{PurePosixPath(name).with_suffix('')}\n" for name, _ in entries())


class VocBoxes(_Voc):
    kind, listed_in = "voc", "Main"

    def fit_into(self, place: Destination) -> dict[str, str]:
        """The XML names the classes, so ``labelmap.txt`` is only for a tool that imports it."""
        self._choose_list(place)
        has_masks = (place.home / VOC_MASKS).exists()  # which it would give another meaning
        if has_masks or _unlistable(self.legend.classes) or not place.record.is_free(_LABEL_MAP):
            return {}
        earlier: list[str] = []
        if (path := place.out / _LABEL_MAP).exists():
            earlier = [line.partition(":")[0] for line in path.read_text("utf-8").splitlines()[1:]]
        elif place.label_files():
            return {}
        names = list(dict.fromkeys([*earlier, *self.legend.classes]))
        return {_LABEL_MAP: _label_map(names, default_palette(len(names)))}

    def check(self, names: Sequence[str]) -> None:
        if self.legend.masks or self.legend.keypoints:
            more = "masks, which may overlap" if self.legend.masks else "keypoints"
            raise InputError(
                f"--format voc holds boxes, and not this run's {more}. Pass --format coco, "
                "labelme or cvat."
            )
        require_text([*names, *self.legend.classes], "voc")

    def files(self, name: str) -> list[str]:
        return [renamed(name, ".xml", "Annotations")]

    def encode(self, named: Named, result: DetectionResult) -> Encoded:
        root, (width, height) = ElementTree.Element("annotation"), result.image.size
        add(root, "folder").text = self.image_folder
        add(root, "filename").text = named.name
        add(root, "source", annotation=DESCRIPTION)
        add(root, "size", width=width, height=height, depth=3)
        add(root, "segmented").text = "0"
        for shape in shapes_of(result):
            name = self.legend.classes[shape.label]
            own = add(root, "object", name=name, pose="Unspecified", truncated=0, difficult=0)
            x0, y0, x1, y1 = shape.box
            (xmin, xmax), (ymin, ymax) = _pixels(x0, x1, width), _pixels(y0, y1, height)
            add(own, "bndbox", xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        return Encoded([as_xml(root).encode()])


class VocMasks(_Voc):
    """Tools read these masks by their colours, and take black for the background."""

    kind, listed_in = MASKS, "Segmentation"

    def __init__(self, legend: Legend, labels: Labels) -> None:
        self.legend = legend
        self.labels = labels
        self.values = MaskValues(labels)

    def check(self, names: Sequence[str]) -> None:
        require_text(names, "voc")
        heading = "VOC's labelmap.txt cannot hold these classes' names. Pass --format coco:"
        raise_problems(heading, _unlistable(self.legend.classes))

    def fit_into(self, place: Destination) -> dict[str, str]:
        self._choose_list(place)
        path, colours = place.out / _LABEL_MAP, dict[str, tuple[int, ...]]()
        has_masks = not all(map(is_prelabel, place.label_files()))
        listed = class_list_of(place, place.out / VOC_MASKS)
        if listed is not None and listed.source == path and is_prelabel(path) and listed.values:
            values = (tuple(rgb_of(code_of(value) or 0)) for value in listed.values)
            colours = dict(zip(listed.names, values, strict=True))
        elif has_masks or (listed is not None and Path(str(listed.source)).parent == place.out):
            self.values = values_in(place, self.labels, listed)
            return {}
        lacking = [name for name in self.legend.classes if name not in colours]
        if lacking and not place.record.is_free(_LABEL_MAP):
            raise InputError(
                f"{path} has no colour for the run's {some(lacking)}. Add a line for each first, "
                "or choose another --out."
            )
        colours = self._with_colours(colours)
        positions = [list(colours).index(name) for name in self.legend.classes]
        by_position = replace(self.labels, mask_values=positions, ignore_index="none")
        self.values = MaskValues(by_position, [x for colour in colours.values() for x in colour])
        return {_LABEL_MAP: _label_map(colours, list(colours.values()))} if lacking else {}

    def _with_colours(self, given: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Each further class gets the run's own colour, or the next that is free."""
        colours, background = dict(given), background_of(self.legend.classes)
        spare = [tuple(colour) for colour in default_palette(len(given) + 256)]
        for index, name in enumerate(self.legend.classes):
            if name not in colours:
                own = tuple(self.legend.palette[index])
                taken = {*colours.values(), *(() if index == background else (_BLACK,))}
                wanted = (_BLACK, own) if index == background else (own,)
                colours[name] = next(x for x in (*wanted, *spare) if x not in taken)
        return colours

    def files(self, name: str) -> list[str]:
        return [renamed(name, ".png", VOC_MASKS)]

    def encode(self, named: Named, result: SegmentationResult) -> Encoded:
        return Encoded([self.values.encode(result.mask)])


def _pixels(start: float, end: float, side: int) -> tuple[int, int]:
    """Whole numbers from 1, with both ends inside. Readers drop a box whose ends are equal."""
    first = max(1, min(round(start) + 1, side - 1))
    return first, max(first + 1, round(end))


def _unlistable(classes: Iterable[str]) -> list[str]:
    return [
        name for name in classes if ":" in name or name.startswith("#") or not name.isprintable()
    ]


def _label_map(classes: Iterable[str], palette: Palette) -> str:
    pairs = zip(classes, palette, strict=True)
    lines = (f"{name}:{','.join(map(str, colour))}::\n" for name, colour in pairs)
    return "# label:color_rgb:parts:actions\n" + "".join(lines)
