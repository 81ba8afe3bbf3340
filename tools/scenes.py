"""Generated landscapes with exact masks and boxes, for the demo and the tests."""

import colorsys
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from PIL import Image, ImageDraw

from qd4v_core.storage.ownership import encode_image

CLASSES = ("sky", "grass", "road", "house", "tree", "ball")

Boxes = list[tuple[str, tuple[int, int, int, int]]]


class _Canvas:
    """Draws each shape in colour on the image, as its class on the mask, and by its thing."""

    def __init__(self, size: tuple[int, int], rng: random.Random) -> None:
        self.image, self.mask = Image.new("RGB", size), Image.new("L", size)
        self.owners, self.rng = Image.new("L", size), rng
        self.things: list[str] = []

    def draw(self, shape: str, points: Sequence[float], name: str, colour: Sequence[float]) -> None:
        """`points` are x, y, x, y... from 0 to 1; `colour` is hue, saturation, value."""
        pixels = [value * self.image.size[i % 2] for i, value in enumerate(points)]
        hue, saturation, value = (x + self.rng.uniform(-0.05, 0.05) for x in colour)
        fill = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(hue % 1, saturation, value))
        getattr(ImageDraw.Draw(self.image), shape)(pixels, fill=fill)
        getattr(ImageDraw.Draw(self.mask), shape)(pixels, fill=CLASSES.index(name))
        getattr(ImageDraw.Draw(self.owners), shape)(pixels, fill=len(self.things))

    def boxes(self) -> Boxes:
        """Around what can be seen of each thing."""
        owners = np.asarray(self.owners)
        seen = (Image.fromarray(owners == i + 1).getbbox() for i in range(len(self.things)))
        return [(name, box) for name, box in zip(self.things, seen, strict=True) if box]


def draw_scene(size: tuple[int, int], seed: int) -> tuple[Image.Image, Image.Image, Boxes]:
    """Houses and balls take any colour, so colour alone does not give the class away."""
    rng = random.Random(seed)
    canvas = _Canvas(size, rng)
    between = rng.uniform
    horizon, far, near = between(0.35, 0.55), between(0.3, 0.7), between(0.3, 0.7)
    canvas.draw("rectangle", (0, 0, 1, horizon), "sky", (0.58, between(0.15, 0.5), 0.9))
    canvas.draw("rectangle", (0, horizon, 1, 1), "grass", (0.25, 0.55, between(0.5, 0.75)))
    road = (far - 0.04, horizon, far + 0.04, horizon, near + 0.25, 1, near - 0.25, 1)
    canvas.draw("polygon", road, "road", (0.1, 0.08, between(0.3, 0.55)))

    things = ["house", "tree", "ball", *rng.choices(("house", "tree", "ball"), k=2)]
    for y, name in sorted((between(horizon + 0.08, 0.97), name) for name in things):
        x, r = between(0.05, 0.95), between(0.07, 0.1) * (0.6 + y)
        canvas.things.append(name)
        if name == "house":
            canvas.draw(
                "rectangle", (x - r, y - 2 * r, x + r, y), name, (between(0, 1), 0.35, 0.85)
            )
            roof = (x - 1.2 * r, y - 2 * r, x + 1.2 * r, y - 2 * r, x, y - 3.2 * r)
            canvas.draw("polygon", roof, name, (0.02, 0.7, 0.55))
            for left in (x - 0.7 * r, x + 0.2 * r):
                window = (left, y - 1.5 * r, left + 0.5 * r, y - 0.8 * r)
                canvas.draw("rectangle", window, name, (0.6, 0.4, 0.25))
        elif name == "tree":
            canvas.draw("rectangle", (x - r / 5, y - r, x + r / 5, y), name, (0.08, 0.7, 0.35))
            crown = (x - r, y - r, x + r, y - r, x, y - 4 * r)
            canvas.draw("polygon", crown, name, (0.35, 0.75, between(0.25, 0.45)))
        else:
            ball = (x - 0.6 * r, y - 1.6 * r, x + 0.6 * r, y)
            canvas.draw("ellipse", ball, name, (between(0, 1), 0.85, 0.9))

    grain = np.random.default_rng(seed).normal(0, 6, (size[1], size[0], 3))
    pixels = np.asarray(canvas.image) * between(0.75, 1.05) + grain
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), canvas.mask, canvas.boxes()


def scene_files(counts: Mapping[str, int], size: tuple[int, int]) -> dict[str, bytes]:
    """``images/<split>``, ``masks/<split>`` and ``classes.txt``. No two scenes are alike."""
    files, seed = {}, 0
    for split, count in counts.items():
        for _ in range(count):
            image, mask, _ = draw_scene(size, seed)
            files[f"images/{split}/scene_{seed:04}.jpg"] = encode_image(image, "JPEG", quality=92)
            files[f"masks/{split}/scene_{seed:04}.png"] = encode_image(mask, "PNG")
            seed += 1
    return {**files, "classes.txt": _as_lines(CLASSES)}


def voc_scene_files(
    counts: Mapping[str, int], size: tuple[int, int], seed: int = 0
) -> dict[str, bytes]:
    """The same scenes with boxes, laid out like one year of Pascal VOC."""
    files = {}
    for split, count in counts.items():
        names = [f"scene_{number:04}" for number in range(seed, seed + count)]
        for name in names:
            image, _, boxes = draw_scene(size, seed)
            files[f"JPEGImages/{name}.jpg"] = encode_image(image, "JPEG", quality=92)
            files[f"Annotations/{name}.xml"] = tostring(_as_xml(size, boxes))
            seed += 1
        files[f"ImageSets/Main/{split}.txt"] = _as_lines(names)
    return files


def write_scenes(root: Path, counts: Mapping[str, int], size: tuple[int, int]) -> None:
    _write(root, scene_files(counts, size))


def write_voc_scenes(
    root: Path, counts: Mapping[str, int], size: tuple[int, int], seed: int = 0
) -> None:
    _write(root, voc_scene_files(counts, size, seed))


def _write(root: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def _as_lines(words: Iterable[str]) -> bytes:
    return ("\n".join(words) + "\n").encode()


def _as_xml(size: tuple[int, int], boxes: Boxes) -> Element:
    def add(parent: Element, tag: str, **children: object) -> Element:
        node = SubElement(parent, tag)
        for name, value in children.items():
            SubElement(node, name).text = str(value)
        return node

    root = Element("annotation")
    add(root, "size", width=size[0], height=size[1])
    for name, (x0, y0, x1, y1) in boxes:
        sliver = int(min(x1 - x0, y1 - y0) < size[1] / 20)
        thing = add(root, "object", name=name, pose="Unspecified", truncated=0, difficult=sliver)
        add(thing, "bndbox", xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)
    return root
