"""Pascal VOC: what the 2007 trainval and test, 2012 trainval and devkit archives unpack into.

The layout follows the challenge's Development Kit documents and the paths in its ``VOCinit.m``.
The side files are those of published ``tree`` listings of a VOCdevkit, and the XML is shaped like
``2007_000027.xml`` (a person with parts) and ``2012_004331.xml`` (the action task).
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from published.files import save_image, write_lines, write_unread, write_xml
from qd4v_tools.scenes import draw_scene

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
ACTIONS = (
    *("jumping", "phoning", "playinginstrument", "reading", "ridingbike", "ridinghorse"),
    *("running", "takingphoto", "usingcomputer", "walking"),
)
SIZE = (96, 72)
_CODE = (
    *("PASemptyobject", "PASemptyrecord", "PASerrmsg", "PASreadrecord", "PASreadrectxt"),
    *("VOCevalcls", "VOCevaldet", "VOCevallayout", "VOCevalseg", "VOCinit", "VOClabelcolormap"),
    *("VOCreadrecxml", "VOCreadxml", "VOCwritexml", "VOCxml2struct"),
)
_EXAMPLES = ("classifier", "detector", "layout", "segmenter")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass
class Year:
    """`main` and `segmentation` give the images of train, val and test, by the task's lists.

    `outside_main` holds the images that no list of Main/ names. Of those, `action` are in the
    action task's lists, `unlisted` are in no list at all, and one is in Segmentation/train.txt.
    """

    folder: Path
    main: dict[str, list[Path]] = field(default_factory=dict)
    segmentation: dict[str, list[Path]] = field(default_factory=dict)
    outside_main: list[Path] = field(default_factory=list)
    action: list[Path] = field(default_factory=list)
    unlisted: list[Path] = field(default_factory=list)


@dataclass
class VOC:
    """`boxes` gives each image's objects as (name, corners, difficult), with the corners as the
    XML has them: counted from 1, with both ends included. A person's parts are not objects.
    """

    root: Path
    years: dict[int, Year] = field(default_factory=dict)
    boxes: dict[Path, list[tuple[str, tuple[int, ...], bool]]] = field(default_factory=dict)

    def images(self, *splits):
        return [x for year in self.years.values() for s in splits for x in year.main.get(s, [])]

    @property
    def trainval(self):
        """What the published detection protocol trains on."""
        return self.images("train", "val")

    @property
    def test(self):
        return self.images("test")


def write_voc(parent, years=(2007, 2012), count=4):
    """Writes ``parent/VOCdevkit``. Each split of Main/ has `count` images, and from 4 on they show
    all 20 classes. Half of them have masks, which show every class too.
    """
    truth = VOC(parent / "VOCdevkit")
    write_unread(truth.root, ["devkit_doc.pdf", "viewanno.m", "viewdet.m"])
    write_unread(truth.root, ["create_segmentations_from_detections.m"])
    write_unread(truth.root, [f"example_{name}.m" for name in _EXAMPLES])
    write_unread(truth.root / "VOCcode", [f"{name}.m" for name in _CODE])
    results = ("VOC2006/Main", "VOC2007/Layout", "VOC2007/Main", "VOC2007/Segmentation")
    for folder in ("local/VOC2006", "local/VOC2007", *(f"results/{x}" for x in results)):
        write_lines(truth.root / folder / "dummy", [])
    for year in years:
        truth.years[year] = _write_year(truth, year, count)
    return truth


def _write_year(truth, year, count):
    own = Year(truth.root / f"VOC{year}")
    splits = ("train", "val", "test") if year == 2007 else ("train", "val")
    own.main, own.segmentation = ({split: [] for split in splits} for _ in range(2))
    # The splits are interleaved in the files' order, as the real ones are.
    for index in range(count * len(splits)):
        split, turn = splits[index % len(splits)], index // len(splits)
        stem = f"{index + 1:06}" if year == 2007 else f"2008_{index + 1:06}"
        names = [CLASSES[(5 * turn + i) % 20] for i in range(5)]
        own.main[split].append(_write_example(truth, own.folder, stem, names, turn % 2 == 0))
        if turn % 2 == 0:
            own.segmentation[split].append(own.main[split][-1])
    if year == 2012:
        extra = _write_example(truth, own.folder, "2007_000032", ["aeroplane", "person"], True)
        own.segmentation["train"].insert(0, extra)
        own.action = [_write_action(truth, own.folder, f"2011_{3279 + i:06}") for i in range(2)]
        own.unlisted = [_write_action(truth, own.folder, "2012_004331")]
        own.outside_main = [extra, *own.action, *own.unlisted]
    _write_lists(truth, own, year)
    return own


def _write_lists(truth, own, year):
    def write(task, prefix, images, line=lambda image: image.stem):
        both = sorted([*images["train"], *images["val"]])
        for split, listed in {**images, "trainval": both}.items():
            path = own.folder / "ImageSets" / task / f"{prefix}{split}.txt"
            write_lines(path, map(line, listed))

    def presence(image, name):
        """1 where the class is there, 0 where only as difficult objects, and -1 where not."""
        found = [int(not difficult) for x, _, difficult in truth.boxes[image] if x == name]
        return f"{image.stem} {max(found, default=-1):2}"

    def person(image):
        return [name for name, _, _ in truth.boxes[image]].index("person") + 1

    write("Main", "", own.main)
    for name in CLASSES:
        write("Main", f"{name}_", own.main, lambda image, name=name: presence(image, name))
    write("Segmentation", "", own.segmentation)
    people = {
        split: [image for image in images if "person" in (x[0] for x in truth.boxes[image])]
        for split, images in own.main.items()
    }
    if year == 2007:
        write("Layout", "", people)
        return
    write("Layout", "", people, lambda image: f"{image.stem} {person(image):2}")
    actors = {"train": own.action[:1], "val": own.action[1:]}
    write("Action", "", actors)
    for name in ACTIONS:
        doing = 1 if name == "walking" else -1
        write("Action", f"{name}_", actors, lambda image, x=doing: f"{image.stem}  1 {x:2}")


def _write_image(truth, folder, stem, names):
    """Gives the path and the objects' boxes, each of which is drawn in its class's colour."""
    seed = len(truth.boxes)
    image, boxes = draw_scene(SIZE, seed)[0], []
    for index, name in enumerate(names):
        left, top = 2 + 18 * index, 4 + (7 * seed + 11 * index) % 30
        image.paste(_colour(CLASSES.index(name) + 1), (left, top, left + 16, top + 32))
        boxes.append((name, (left + 1, top + 1, left + 16, top + 32), False))
    if len(names) == 5 and seed % 2:
        boxes.append((names[0], (80, 67, 94, 72), True))
    path = save_image(folder / "JPEGImages" / f"{stem}.jpg", image)
    truth.boxes[path] = boxes
    return path, boxes


def _write_example(truth, folder, stem, names, segmented):
    path, boxes = _write_image(truth, folder, stem, names)
    objects = []
    for name, (left, top, right, bottom), difficult in boxes:
        entry = {"name": name, "pose": "Unspecified", "truncated": 0, "difficult": int(difficult)}
        entry["bndbox"] = _bndbox(left, top, right, bottom)
        if name == "person":
            entry["part"] = [
                {
                    "name": part,
                    "bndbox": _bndbox(left + 4, top + 10 * i, right - 4, top + 10 * i + 8),
                }
                for i, part in enumerate(("head", "hand", "foot"))
            ]
        objects.append(entry)
    fields = {"folder": folder.name, "filename": path.name, "source": _source(folder)}
    if folder.name == "VOC2007":
        fields["source"]["flickrid"] = 1
        fields["owner"] = {"flickrid": "generated", "name": "generated"}
    fields["size"] = {"width": SIZE[0], "height": SIZE[1], "depth": 3}
    fields |= {"segmented": int(segmented), "object": objects}
    write_xml(folder / "Annotations" / f"{stem}.xml", fields)
    if segmented:
        _write_masks(folder, stem, boxes)
    return path


def _write_action(truth, folder, stem):
    """The action task's files have their elements in alphabetical order, and no `truncated`."""
    path, [(_, corners, _)] = _write_image(truth, folder, stem, ["person"])
    entry = {
        "name": "person",
        "actions": {name: int(name == "walking") for name in sorted((*ACTIONS, "other"))},
        "bndbox": dict(sorted(_bndbox(*corners).items())),
        "difficult": 0,
        "pose": "Unspecified",
        "point": {"x": corners[0] + 8, "y": corners[1] + 16},
    }
    fields = {"filename": path.name, "folder": folder.name, "object": entry, "segmented": 0}
    fields["size"] = {"depth": 3, "height": SIZE[1], "width": SIZE[0]}
    write_xml(folder / "Annotations" / f"{stem}.xml", {**fields, "source": _source(folder)})
    return path


def _write_masks(folder, stem, boxes):
    """Both are palette images, with 255 around each object."""
    classes, objects = np.zeros((2, SIZE[1], SIZE[0]), np.uint8)
    for index, (name, (left, top, right, bottom), _) in enumerate(boxes):
        for mask, value in ((classes, CLASSES.index(name) + 1), (objects, index + 1)):
            mask[top - 2 : bottom + 1, left - 2 : right + 1] = 255
            mask[top - 1 : bottom, left - 1 : right] = value
    classes[:2, :80] = np.arange(1, 21).repeat(4)
    for kind, mask in (("Class", classes), ("Object", objects)):
        image = Image.fromarray(mask)
        image.putpalette([channel for value in range(256) for channel in _colour(value)])
        save_image(folder / f"Segmentation{kind}" / f"{stem}.png", image)


def _colour(value):
    """VOC's palette deals a value's bits out to red, green and blue, from the top bit down."""
    return tuple(
        sum((value >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
        for channel in range(3)
    )


def _bndbox(*corners):
    return dict(zip(_CORNERS, corners, strict=True))


def _source(folder):
    name = folder.name
    return {"database": f"The {name} Database", "annotation": f"PASCAL {name}", "image": "flickr"}
