"""Writes Pascal VOC's folders: XML for boxes, or a PNG file for each mask."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from xml.etree import ElementTree

from qd4v_dense.data.masks.conventions import is_background
from qd4v_dense.data.masks.drawing import Palette, default_palette
from qd4v_dense.inference.plain import encode_mask
from qd4v_dense.inference.results import DetectionResult, Legend, SegmentationResult
from qd4v_dense.inference.writer import Encoded, Entries, Named, Writer, renamed
from qd4v_dense.prelabels.shapes import DESCRIPTION, shapes_of
from qd4v_dense.prelabels.texts import add, as_xml, require_text
from qd4v_pretrain.core.errors import InputError, raise_problems


class VocBoxes(Writer):
    key, image_folder = "voc", "JPEGImages"

    def __init__(self, legend: Legend) -> None:
        self.legend, listed = legend, not _unlistable(legend.classes)  # the XML names them anyway
        self.shared = ["ImageSets/Main/train.txt", *["labelmap.txt"] * listed]

    def check(self, names: Iterable[str]) -> None:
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
        add(root, "folder").text, add(root, "filename").text = self.image_folder, named.name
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

    def finish(self, entries: Entries) -> list[Iterable[str]]:
        classes = self.legend.classes
        lists: list[Iterable[str]] = [
            _stems(entries),
            _label_map(classes, default_palette(len(classes))),
        ]
        return lists[: len(self.shared)]


class VocMasks(Writer):
    """Tools read these masks by their colours, and take black for the background."""

    key, image_folder = "voc", "JPEGImages"
    shared = ("ImageSets/Segmentation/train.txt", "labelmap.txt")

    def __init__(self, legend: Legend) -> None:
        self.legend, self.palette = legend, [tuple(colour) for colour in legend.palette]
        if len({*self.palette, (0, 0, 0)}) <= len(self.palette):
            self.palette = list(map(tuple, default_palette(len(self.palette))))
        for index in [i for i, name in enumerate(legend.classes) if is_background(name)][:1]:
            self.palette[index] = (0, 0, 0)

    def check(self, names: Iterable[str]) -> None:
        require_text(names, "voc")
        heading = "VOC's labelmap.txt cannot hold these classes' names. Pass --format coco:"
        raise_problems(heading, _unlistable(self.legend.classes))

    def files(self, name: str) -> list[str]:
        return [renamed(name, ".png", "SegmentationClass")]

    def encode(self, named: Named, result: SegmentationResult) -> Encoded:
        return Encoded([encode_mask(result.mask, self.palette)])

    def finish(self, entries: Entries) -> list[Iterable[str]]:
        return [_stems(entries), _label_map(self.legend.classes, self.palette)]


def _pixels(start: float, end: float, side: int) -> tuple[int, int]:
    """Whole numbers from 1, with both ends inside. Readers drop a box whose ends are equal."""
    first = max(1, min(round(start) + 1, side - 1))
    return first, max(first + 1, round(end))


def _unlistable(classes: Iterable[str]) -> list[str]:
    return [
        name for name in classes if ":" in name or name.startswith("#") or not name.isprintable()
    ]


def _stems(entries: Entries) -> Iterator[str]:
    return (f"{PurePosixPath(name).with_suffix('')}\n" for name, _ in entries())


def _label_map(classes: Iterable[str], palette: Palette) -> Iterator[str]:
    yield "# label:color_rgb:parts:actions\n"
    for name, colour in zip(classes, palette, strict=True):
        yield f"{name}:{','.join(map(str, colour))}::\n"
