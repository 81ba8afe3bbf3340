"""A user who labels by hand in each format, and a view of the labels as training reads them.

The files are written from each tool's own description, without QD4V's writers.
"""

import json
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import yaml
from PIL import Image
from samples import QUICK_DETECTOR

from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.masks.data import examine
from qd4v_dense.data.masks.layouts import Layout
from qd4v_tools.scenes import draw_scene

SIZE = (64, 48)
BACKGROUND = "background"
CLASSES = ["zebra", "ant"]  # not in the alphabet's order, which a run's classes are in
VALUES = {BACKGROUND: 1, "zebra": 7, "ant": 3, "moth": 26}
COLOURS = {"zebra": (250, 30, 30), "ant": (30, 250, 30), "moth": (30, 30, 250)}
IMAGE_FOLDERS = {"labelme": "", "voc": "JPEGImages"}
DETECTOR = {
    **QUICK_DETECTOR,
    **{"INPUT.MIN_SIZE_TRAIN": (48,), "INPUT.MIN_SIZE_TEST": 48, "TEST.DETECTIONS_PER_IMAGE": 4},
    "QD4V.PRECISION": "float32",
}


def write_video(path, count):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", 30)
        stream.codec_context.width, stream.codec_context.height = SIZE
        for index in range(count):
            video.mux(stream.encode(av.VideoFrame.from_image(draw_scene(SIZE, index)[0])))
        video.mux(stream.encode())
    return path


def scene(path, chance, classes=CLASSES, **options):
    """Writes an image, and gives its shapes: a class and a box, side by side."""
    blocks = chance.integers(60, 190, (6, 8, 3), dtype=np.uint8)
    pixels = np.array(Image.fromarray(blocks).resize(SIZE, Image.Resampling.BILINEAR))
    shapes, width = [], SIZE[0] // len(classes)
    for place, name in enumerate(chance.permutation(classes).tolist()):
        x0, y0 = place * width + int(chance.integers(1, 4)), int(chance.integers(2, 20))
        box = (x0, y0, x0 + width - 5, y0 + int(chance.integers(14, 26)))
        pixels[box[1] : box[3], box[0] : box[2]] = COLOURS[name]
        shapes.append((name, box))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return shapes


def painted(shapes):
    names = np.full(SIZE[::-1], BACKGROUND, object)
    for name, (x0, y0, x1, y1) in shapes:
        names[y0:y1, x0:x1] = name
    return names


def label(folder, key, image, shapes, outlines=False):
    """Gives an image of that folder these labels, in place of any that it has."""
    writer = {"yolo": _yolo, "coco": _coco, "cvat": _cvat, "labelme": _labelme, None: _mask}
    voc = _voc_mask if outlines else _voc
    writer.get(key, voc)(Path(folder), Path(image), shapes, outlines)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _corners(box):
    x0, y0, x1, y1 = box
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


def _nearest(folder, name):
    return next((x / name for x in (folder, folder.parent) if (x / name).exists()), folder / name)


def _yolo(folder, image, shapes, outlines):
    path = _nearest(folder, "data.yaml")
    settings = yaml.safe_load(path.read_text()) if path.exists() else {}
    names = settings.get("names") or dict(enumerate(CLASSES))
    new = [name for name, _ in shapes if name not in names.values()]
    if new or not settings:
        names.update(enumerate(new, len(names)))
        _write(path, yaml.safe_dump({**settings, "names": names}))
    numbers, rows = {name: number for number, name in names.items()}, []
    for name, (x0, y0, x1, y1) in shapes:
        centred = [[(x0 + x1) / 2, (y0 + y1) / 2], [x1 - x0, y1 - y0]]
        values = np.divide(_corners((x0, y0, x1, y1)) if outlines else centred, SIZE).ravel()
        rows.append(" ".join([str(numbers[name]), *(f"{x:.6f}" for x in values)]) + "\n")
    _write(folder / "labels" / f"{image.stem}.txt", "".join(rows))


def _document(folder, suffix, image):
    """The file that lists the image, or else the first."""
    listing = (x for x in sorted(folder.glob(f"*{suffix}")) if f'"{image.name}"' in x.read_text())
    return next(listing, folder / f"annotations{suffix}")


def _coco(folder, image, shapes, outlines):
    path = _document(folder, ".json", image)
    empty = {"images": [], "annotations": [], "categories": []}
    document = json.loads(path.read_text()) if path.exists() else empty

    def id_of(section, key, value, **more):
        if not any(x[key] == value for x in document[section]):
            number = max((x["id"] for x in document[section]), default=0) + 1
            document[section].append({"id": number, key: value, **more})
        return next(x["id"] for x in document[section] if x[key] == value)

    number = id_of("images", "file_name", image.name, width=SIZE[0], height=SIZE[1])
    entries = [x for x in document["annotations"] if x["image_id"] != number]
    for name, (x0, y0, x1, y1) in shapes:
        outline = [np.ravel(_corners((x0, y0, x1, y1))).tolist()] if outlines else []
        category = id_of("categories", "name", name)
        own = {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": outline, "iscrowd": 0}
        entries.append({"image_id": number, "category_id": category, **own})
    document["annotations"] = [{**x, "id": index} for index, x in enumerate(entries, 1)]
    _write(path, json.dumps(document))


def _cvat(folder, image, shapes, outlines):
    path = _document(folder, ".xml", image)
    empty = "<annotations><version>1.1</version></annotations>"
    root = ElementTree.fromstring(path.read_bytes() if path.exists() else empty)
    for old in [x for x in root.findall("image") if x.get("name") == image.name]:
        root.remove(old)
    size = {"width": str(SIZE[0]), "height": str(SIZE[1])}
    node = ElementTree.SubElement(root, "image", id=str(len(root)), name=image.name, **size)
    for name, box in shapes:
        if outlines:
            points = ";".join(f"{x},{y}" for x, y in _corners(box))
            ElementTree.SubElement(node, "polygon", label=name, points=points)
        else:
            ends = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, box), strict=True))
            ElementTree.SubElement(node, "box", label=name, **ends)
    _write(path, ElementTree.tostring(root, "unicode"))


def _labelme(folder, image, shapes, outlines):
    drawn = [
        {"label": name, "shape_type": "polygon", "points": _corners(box)}
        if outlines
        else {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        for name, box in shapes
    ]
    size = {"imageWidth": SIZE[0], "imageHeight": SIZE[1]}
    _write(
        image.with_suffix(".json"), json.dumps({"shapes": drawn, "imagePath": image.name, **size})
    )


def _voc(folder, image, shapes, outlines):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in shapes
    )
    size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
    text = f"<annotation><filename>{image.name}</filename>{size}{objects}</annotation>"
    _write(folder / "Annotations" / f"{image.stem}.xml", text)


def _voc_mask(folder, image, shapes, outlines):
    """In colours, as CVAT exports it."""
    path = _nearest(folder, "labelmap.txt")
    lines = path.read_text().splitlines() if path.exists() else [f"{BACKGROUND}:0,0,0::"]
    listed = [line.split(":")[0] for line in lines]
    if new := [name for name in (*CLASSES, *dict(shapes)) if name not in listed]:
        lines += [f"{x}:{','.join(map(str, COLOURS[x]))}::" for x in dict.fromkeys(new)]
        _write(path, "\n".join(lines) + "\n")
    rows = (line.split(":") for line in lines if not line.startswith("#"))
    colours = {name: list(map(int, colour.split(","))) for name, colour, *_ in rows}
    _save(folder / "SegmentationClass" / f"{image.stem}.png", shapes, colours)


def _mask(folder, image, shapes, outlines):
    if (path := folder / "masks" / "classes.json").exists():
        values = json.loads(path.read_text())
        if new := {name: 50 for name, _ in shapes if name not in values}:
            _write(path, json.dumps(values := values | new))
    else:
        path = _nearest(folder, "classes.txt")
        listed = path.read_text().split()[1::2] if path.exists() else [BACKGROUND, *CLASSES]
        values = {name: VALUES[name] for name in (*listed, *dict(shapes))}
        _write(path, "".join(f"{value} {name}\n" for name, value in values.items()))
    _save(folder / "masks" / f"{image.stem}.png", shapes, values)


def _save(path, shapes, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = [[values[name] for name in row] for row in painted(shapes)]
    Image.fromarray(np.array(pixels, np.uint8)).save(path)


def boxes_read(root, **flags):
    """Each image's classes and boxes, by its file's name."""
    data = read_boxes(Path(root))
    names = data.class_names()
    truths = (x for own in check_boxes(data.splits, names, **flags).truths.values() for x in own)
    return {
        x.image.name: [(names[c], box) for c, box in zip(x.classes, x.boxes, strict=True)]
        for x in truths
    }


def masks_read(root):
    """Each image's pixels as the names of their classes, by its file's name, and the classes."""
    found = Layout(str(root)).read()
    labels, _ = examine(found, found.splits, {}, False)
    names = np.array([*labels.classes, *["ignored"] * (256 - len(labels.classes))], object)
    pairs = (pair for own in found.splits.values() for pair in own)
    return {pair.image.name: names[labels.read(pair)] for pair in pairs}, labels


def assert_same_boxes(found, wanted):
    assert found.keys() == wanted.keys()
    for image, shapes in wanted.items():
        assert [name for name, _ in found[image]] == [name for name, _ in shapes], image
        for (_, box), (_, other) in zip(found[image], shapes, strict=True):
            np.testing.assert_allclose(box, other, atol=1.51, err_msg=image)  # VOC's are whole


def assert_same_masks(found, wanted):
    assert found.keys() == wanted.keys()
    for image, names in wanted.items():
        assert (found[image] != names).mean() < 0.02, image  # polygons are simplified
