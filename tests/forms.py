"""One small generated data set, and writers of it in the forms that people's tools give."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import all_at_once
from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.masks.data import examine, layout_of

SIZE = (48, 32)
NAMES = ["background", "café", "no", "wet floor"]
COLOURS = [(0, 0, 0), (200, 30, 30), (128, 128, 128), (10, 10, 250)]
SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2


class Item(NamedTuple):
    """Its objects are rectangles, so masks, polygons and boxes can all hold them exactly."""

    split: str
    stem: str
    pixels: np.ndarray
    mask: np.ndarray
    boxes: list


def _item(index):
    chance = np.random.default_rng(index)
    mask, boxes = np.zeros(SIZE[::-1], np.uint8), []
    for label in (1, 2, 3):
        x0, y0 = 16 * (label - 1) + int(chance.integers(4)), int(chance.integers(12))
        x1, y1 = x0 + int(chance.integers(6, 12)), y0 + int(chance.integers(6, 20))
        mask[y0:y1, x0:x1] = label
        boxes.append((NAMES[label], (x0, y0, x1, y1)))
    noise = chance.integers(0, 40, (*mask.shape, 3))
    pixels = (0.8 * np.array(COLOURS)[mask] + noise).astype(np.uint8)
    return Item(SPLITS[index], f"n{index} é.v2", pixels, mask, boxes)


ITEMS = [_item(index) for index in range(len(SPLITS))]


def put(path, content, encoding="utf-8", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    if isinstance(content, Image.Image):
        content.save(path, **options)
    elif isinstance(content, dict | list):
        path.write_text(json.dumps(content), encoding)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def place(root, pattern, item):
    """`{s}` is the split, `{long}` and `{short}` other words for it, and `{n}` the name."""
    long = {"train": "training", "val": "validation", "test": "testing"}[item.split]
    words = {"s": item.split, "long": long, "short": item.split.replace("val", "valid")}
    return root / pattern.format(n=item.stem, S=item.split.title(), **words)


def write_images(root, pattern):
    for item in ITEMS:
        put(place(root, pattern, item), item.pixels, lossless=True)


def write_lists(root, pattern, line="{n}", end="\n", encoding="utf-8"):
    for split in dict.fromkeys(SPLITS):
        own = [item for item in ITEMS if item.split == split]
        lines = "".join(line.format(n=item.stem, s=split) + end for item in own)
        put(place(root, pattern, own[0]), lines, encoding)


def write_masks(root, masks="masks/{s}/{n}.png", images="images/{s}/{n}.png", change=None):
    write_images(root, images)
    for item in ITEMS:
        put(place(root, masks, item), item.mask if change is None else change(item.mask))
    return root


def with_palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette([value for colour in colours for value in colour])
    return image


def ring(corners):
    x0, y0, x1, y1 = corners
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def as_xml(item):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in item.boxes
    )
    return f"<annotation><size><width>48</width><height>32</height></size>{objects}</annotation>"


def as_yolo(item, polygons=False):
    lines = []
    for name, (x0, y0, x1, y1) in item.boxes:
        box = (
            ring((x0, y0, x1, y1)) if polygons else [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
        )
        shares = (f"{value / SIZE[i % 2]:.6f}" for i, value in enumerate(box))
        lines.append(" ".join([str(NAMES.index(name) - 1), *shares]) + "\n")
    return "".join(lines)


def as_labelme(item):
    shapes = [
        {"label": name, "shape_type": "polygon", "points": np.reshape(ring(box), (4, 2)).tolist()}
        for name, box in item.boxes
    ]
    x0, y0, x1, y1 = item.boxes[0][1]
    shapes[0].update(shape_type="rectangle", points=[[x1, y0], [x0, y1]])
    return {"shapes": shapes, "imageWidth": SIZE[0], "imageHeight": SIZE[1], "imageData": None}


def as_coco(items, name="{n}.png", first=1, gap=1, outline="polygon"):
    ids = {label: first + gap * index for index, label in enumerate(NAMES[:0:-1])}
    images, annotations = [], []
    for number, item in enumerate(items[::-1]):
        file = name.format(n=item.stem, s=item.split)
        images.append({"id": number, "file_name": file, "width": SIZE[0], "height": SIZE[1]})
        for label, (x0, y0, x1, y1) in item.boxes:
            inside = np.asfortranarray(item.mask == NAMES.index(label))
            flat = inside.ravel("F")
            edges = np.flatnonzero(np.diff(flat, prepend=False))
            shapes = {
                "polygon": [ring((x0, y0, x1, y1))],
                "packed": {
                    "counts": coco_masks.encode(inside)["counts"].decode(),
                    "size": [32, 48],
                },
                "runs": {"counts": np.diff([0, *edges, flat.size]).tolist(), "size": [32, 48]},
            }
            entry = {
                "image_id": number,
                "category_id": ids[label],
                "segmentation": shapes.get(outline, []),
            }
            annotations.append({**entry, "bbox": [x0, y0, x1 - x0, y1 - y0]})
    categories = [{"id": number, "name": label} for label, number in ids.items()]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_each(root, pattern, images, convert, encoding="utf-8"):
    write_images(root, images)
    for item in ITEMS:
        put(place(root, pattern, item), convert(item), encoding)
    return root


def write_coco(root, pattern="{s}.json", images="images/{n}.png", encoding="utf-8", **options):
    write_images(root, images)
    for split in dict.fromkeys(SPLITS):
        own = [item for item in ITEMS if item.split == split]
        put(place(root, pattern, own[0]), as_coco(own, **options), encoding)
    return root


def read_segmentation(root, **settings):
    """The labels, and each image's split, pixels and mask."""
    settings["root"] = str(root)
    with all_at_once():
        found = layout_of(settings).read()
        labels, _ = examine(found, found.splits, settings, images=True)
    return labels, [
        (split, np.asarray(read_image(pair.image)).tolist(), labels.read(pair).tolist())
        for split, pairs in found.splits.items()
        for pair in pairs
    ]


def read_detection(root, drawn_on="auto"):
    with all_at_once():
        data = read_boxes(root)
        names = data.class_names()
        checked = check_boxes(data.splits, names, drawn_on)
    return [
        (
            split,
            np.asarray(read_image(truth.image)).tolist(),
            [
                (names[n], tuple(x))
                for n, x in zip(truth.classes, truth.boxes.tolist(), strict=True)
            ],
        )
        for split, truths in checked.truths.items()
        for truth in truths
    ]


MASKS = [(item.split, item.pixels.tolist(), item.mask.tolist()) for item in ITEMS]
BOXES = [(item.split, item.pixels.tolist(), item.boxes) for item in ITEMS]
