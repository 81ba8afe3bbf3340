"""Writes CVAT's XML, which it imports as "CVAT 1.1"."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from qd4v_core.data.decoding.texts import read_xml
from qd4v_core.data.limits import DATA_SET_MB
from qd4v_core.prediction.writer import Encoded, Entries, Named, Writer, numbered
from qd4v_dense.data.masks.drawing import default_palette
from qd4v_dense.data.prelabels.destination import Destination
from qd4v_dense.data.prelabels.shapes import (
    DESCRIPTION,
    Dense,
    add,
    as_xml,
    require_text,
    shapes_of,
)


class Cvat(Writer):
    """An object's parts and keypoints share a group. A skeleton would need a drawing of its own."""

    key = kind = "cvat"
    shared = "annotations.xml"

    def fit_into(self, place: Destination) -> dict[str, str]:
        self.shared = numbered("annotations.xml", place.record.is_free)
        return {}

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        for image in read_xml(path, DATA_SET_MB).findall("image"):
            size = [image.attrib["width"], image.attrib["height"]]
            yield image.attrib["name"], [size, [(node.tag, node.attrib) for node in image]]

    def check(self, names: Sequence[str]) -> None:
        require_text([*names, *self.legend.classes, *self.legend.keypoints], "cvat")

    def encode(self, named: Named, result: Dense) -> Encoded:
        nodes = []
        for number, shape in enumerate(shapes_of(result), 1):
            name = self.legend.classes[shape.label]
            corners = dict(
                zip(("xtl", "ytl", "xbr", "ybr"), map("{:.2f}".format, shape.box), strict=True)
            )
            parts = [("polygon", name, _points(ring)) for ring in shape.rings]
            parts = parts or [("box", name, corners)]
            if shape.keypoints is not None:
                pairs = zip(self.legend.keypoints, shape.keypoints, strict=True)
                parts += [("points", own, _points(point[None])) for own, point in pairs]
            usual = {"source": "auto", "occluded": "0", "z_order": "0"}
            if len(parts) > 1:
                usual["group_id"] = str(number)
            nodes += [(tag, {"label": label, **own, **usual}) for tag, label, own in parts]
        return Encoded(entry=[result.image.size, nodes])

    def finish(self, entries: Entries) -> Iterator[str]:
        meta, count = Element("meta"), sum(1 for _ in entries())
        labels = add(add(meta, "task", name=DESCRIPTION, size=count, mode="annotation"), "labels")
        drawn = (own["label"] for _, (_, nodes) in entries() for _, own in nodes)
        names = list(dict.fromkeys([*self.legend.classes, *self.legend.keypoints, *drawn]))
        colours = [*self.legend.palette, *default_palette(len(names))[len(self.legend.palette) :]]
        for name, colour in zip(names, colours, strict=True):
            add(
                labels,
                "label",
                name=name,
                color=f"#{bytes(colour).hex()}",
                type="any",
                attributes="",
            )
        yield '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        yield as_xml(meta)
        for number, (name, ((width, height), nodes)) in enumerate(entries()):
            image = Element(
                "image", id=str(number), name=name, width=str(width), height=str(height)
            )
            for tag, attributes in nodes:
                SubElement(image, tag, attributes)
            yield as_xml(image)
        yield "</annotations>\n"


def _points(points: np.ndarray) -> dict[str, str]:
    return {"points": ";".join(f"{x:.2f},{y:.2f}" for x, y in points)}
