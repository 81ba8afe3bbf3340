"""Writes the kinds of file that the published data sets are made of."""

from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from samples import write_image
from scipy.io import savemat


@dataclass
class Download:
    """What is true of a readout's tree. `root` is the folder that its archives unpack into.

    A row is an image (its path, or its pixels), its labels, and the split that it is distributed
    in, or None. The labels are a class's name, a list of numbers, or keypoints (J, 2) in pixels
    with NaN where not visible. `absent` holds the images that are annotated but not there.
    """

    root: Path
    rows: list[tuple] = field(default_factory=list)
    absent: list[Path] = field(default_factory=list)

    def add(self, path, labels, split=None, size=(40, 32)):
        """Writes an image that is unlike the others."""
        self.rows.append((write_image(path, size, seed=len(self.rows)), labels, split))
        return path


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_bytes(path, content):
    _made(path).write_bytes(content)
    return path


def write_lines(path, lines, end="\n"):
    return write_bytes(path, "".join(f"{line}{end}" for line in lines).encode())


def write_unread(folder, names):
    """Side files, such as programs and manuals, of which only the names matter."""
    for name in names:
        write_lines(folder / name, [f"This generated file stands in for the real {name}"])


def save_image(path, image):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(_made(path))
    return path


def write_xml(path, fields):
    """`fields` is the content of ``<annotation>``. A list repeats its element."""

    def fill(element, content):
        if not isinstance(content, dict):
            element.text = str(content)
            return element
        for tag, value in content.items():
            for each in value if isinstance(value, list) else [value]:
                fill(ElementTree.SubElement(element, tag), each)
        return element

    root = fill(ElementTree.Element("annotation"), fields)
    ElementTree.indent(root, "\t")
    return write_bytes(path, ElementTree.tostring(root) + b"\n")


def write_mat(path, variables):
    savemat(_made(path), variables)
    return path


def structs(rows):
    """A MATLAB array of structs."""
    array = np.empty(len(rows), [(key, "O") for key in rows[0]])
    for index, row in enumerate(rows):
        array[index] = tuple(row.values())
    return array
