"""Each ambiguous or broken form ends with status 2 before training, and says where, why and what
to do. `qd4v check` says the same.
"""

import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from forms import (
    COLOURS,
    ITEMS,
    NAMES,
    as_coco,
    as_labelme,
    as_xml,
    as_yolo,
    put,
    write_coco,
    write_each,
    write_images,
    write_masks,
)
from PIL import Image, ImageFilter
from samples import turned

FIRST = ITEMS[0]
N = FIRST.stem
IMAGE, MASK = f"images/train/{N}.png", f"masks/train/{N}.png"
XML, TEXT = f"labels/train/{N}.xml", f"labels/train/{N}.txt"
TRAIN = [item for item in ITEMS if item.split == "train"]

START = {
    "masks": ("train-seg", write_masks),
    "polygons": ("train-seg", write_coco),
    "coco": ("train-det", write_coco),
    "voc": (
        "train-det",
        lambda x: write_each(x, "labels/{s}/{n}.xml", "images/{s}/{n}.png", as_xml),
    ),
    "yolo": (
        "train-det",
        lambda x: write_each(x, "labels/{s}/{n}.txt", "images/{s}/{n}.png", as_yolo),
    ),
    "labelme": ("train-seg", lambda x: write_each(x, "{s}/{n}.json", "{s}/{n}.png", as_labelme)),
    "table": ("linear-eval", lambda x: write_images(x, "images/{n}.png")),
    "pictures": ("pretrain", lambda x: write_images(x, "images/{s}/{n}.png")),
}


def huge_png():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 13300, 13300, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def every_mask(change):
    return lambda root: write_masks(root, change=change)


def in_colour(mask):
    return Image.fromarray(np.array(COLOURS, np.uint8)[mask])


def coco_with(section, **values):
    document = as_coco(TRAIN)
    document[section][0].update(values)
    return document


def sparse(megabytes):
    return lambda path: os.truncate(path, megabytes * 10**6)


def link_to_nothing(path):
    path.unlink()
    path.symlink_to("gone.png")


def stack(path):
    page = Image.fromarray(FIRST.pixels)
    page.save(path, "TIFF", save_all=True, append_images=[page])


TURNED = {IMAGE: lambda path: put(path, FIRST.pixels, exif=turned(3))}
LAUGHS = '<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><annotation>&d;</annotation>'
ROWS = "".join(f"{item.stem}.png,{index % 2}\n" for index, item in enumerate(ITEMS))
MANY = [{"id": n, "name": str(n)} for n in range(10_001)]

# The data set, what is done to its files, and the file, the cause and the remedy in the message.
CASES = [
    ("pictures", {IMAGE: b""}, N, "is empty", "Replace or remove"),
    ("pictures", {IMAGE: huge_png()}, N, "175 megapixels", "Cut it into tiles"),
    (
        "pictures",
        {"images/train/a.HEIC": b"\0\0\0\x18ftypheic" + bytes(40)},
        "a.HEIC",
        "HEIC",
        "to JPEG",
    ),
    ("pictures", {IMAGE: "version https://git-lfs"}, N, "LFS pointer", "git lfs pull"),
    ("pictures", {IMAGE: "%!PS-Adobe-3.0 EPSF-3.0"}, N, "no image", "Save it as"),
    ("pictures", {IMAGE: link_to_nothing}, N, "leads nowhere", "Replace or remove"),
    ("pictures", {"images/train/a.png": os.mkfifo}, "a.png", "not an ordinary file", "remove"),
    ("pictures", {IMAGE: stack}, N, "stack of pages", "a file of its own"),
    ("masks", {IMAGE: cut_off}, N, "truncated", "Replace or remove"),
    ("masks", {MASK: os.unlink}, IMAGE, "no mask", "Add, rename or remove"),
    ("masks", {IMAGE: os.unlink}, MASK, "no image", "Add, rename or remove"),
    ("masks", {"images/val": shutil.rmtree}, "masks/val", "no image", "Add, rename"),
    ("masks", {f"images/train/{N}.bmp": FIRST.pixels}, N, "the same name", "rename"),
    ("masks", {f"labels/train/{N}.png": FIRST.mask}, MASK, "could be", "remove"),
    ("masks", {MASK: FIRST.mask[:9]}, MASK, "48x9, but", "at the image's size"),
    ("masks", {MASK: os.unlink, MASK[:-3] + "jpg": FIRST.mask}, N, "JPEG", "as PNG"),
    ("masks", TURNED, N, "either way up", "--drawn-on"),
    ("masks", {MASK: os.unlink, MASK[:-3] + "tif": FIRST.mask / np.float32(3)}, N, "whole", "Save"),
    (
        "masks",
        {"": every_mask(lambda x: in_colour(x).filter(ImageFilter.SMOOTH))},
        "masks/",
        "specks",
        "hard edges",
    ),
    (
        "masks",
        {MASK: np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype="u1")},
        MASK,
        "colours",
        "hard edges",
    ),
    ("masks", {"": every_mask(lambda x: 0 * x)}, "masks/train", "one class only", "Label another"),
    (
        "masks",
        {"": every_mask(np.sign), MASK: 255 * np.sign(FIRST.mask)},
        MASK,
        "holds 255",
        "all alike",
    ),
    ("masks", {"classes.txt": "a\nb\nc"}, "classes.txt", "from 0 to 3", "--ignore-index 3 or 0"),
    ("masks", {"classes.txt": "a\nb"}, MASK, "but the classes are 0, 1", "list it as a class"),
    ("masks", {"classes.txt": "a\nb\na\nc"}, "classes.txt", "two classes", "its own"),
    (
        "masks",
        {"classes.txt": "\n".join(map(str, range(600)))},
        "classes.txt",
        "up to 255",
        "merge",
    ),
    (
        "masks",
        {"classes.txt": b"a\0b\0\n\0"},
        "classes.txt",
        "encoding",
        "UTF-8",
    ),
    ("masks", {"classes.txt": "a,0,0,0\nb,9,9,9\nc,1,x,1"}, "classes.txt", "`c,1,x,1`", "Correct"),
    ("masks", {"classes.txt": "a,0,0,0\nb,300,0,0"}, "classes.txt", "nor a colour", "Correct"),
    (
        "masks",
        {"": every_mask(in_colour), "classes.txt": "a #000000\nb #c81e1e"},
        MASK,
        "#0a0afa",
        "--ignore-index",
    ),
    (
        "masks",
        {"masks": lambda x: [p.rename(p.with_stem(f"x{p.stem}")) for p in [*x.rglob("*.png")]]},
        "masks/",
        "has the name",
        "--masks",
    ),
    (
        "polygons",
        {"train.json": coco_with("annotations", segmentation=[])},
        "train.json",
        "no outline",
        "Correct",
    ),
    (
        "polygons",
        {"train.json": coco_with("annotations", segmentation=[[0, 0, 1e12, 0, 5, 5]])},
        "train.json",
        "far outside",
        "Correct",
    ),
    (
        "polygons",
        {"train.json": coco_with("annotations", segmentation={"counts": [9], "size": [32, 48]})},
        "train.json",
        "add up",
        "Correct",
    ),
    (
        "polygons",
        {"classes.txt": "\n".join(NAMES).replace("wet", "dry")},
        "train.json",
        "'wet floor'",
        "Rename",
    ),
    (
        "labelme",
        {f"train/{N}.json": {"shapes": [{"label": "a", "shape_type": "line", "points": [[0, 0]]}]}},
        N,
        "a line",
        "Correct",
    ),
    ("coco", {"train.json": cut_off}, "train.json", "cut off", "Export it again"),
    (
        "coco",
        {"train.json": '{"images":' + "[" * 10**5},
        "train.json",
        "too deep",
        "the right file",
    ),
    ("coco", {"train.json": sparse(2001)}, "train.json", "2,000 MB", "divide the data"),
    ("coco", {"train2.json": as_coco(TRAIN)}, "train2.json", "could both be", "Move one"),
    ("coco", {"val.json": as_coco(ITEMS[:1])}, N, "again in val", "Remove one"),
    ("coco", {f"images/{N}.png": os.unlink}, N, "cannot be found", "Add or unlist"),
    (
        "coco",
        {"train.json": coco_with("annotations", category_id=9)},
        "train.json",
        "category 9",
        "Export",
    ),
    (
        "coco",
        {"train.json": coco_with("images", width=96)},
        "train.json",
        "96x32",
        "image's size",
    ),
    (
        "coco",
        {
            "train.json": {
                **as_coco(TRAIN),
                "annotations": [{"image_id": 0, "category_id": 1, "bbox": [0.1, 0.1, 0.5, 0.5]}],
            }
        },
        "train.json",
        "fractions",
        "in pixels",
    ),
    (
        "coco",
        {
            "train.json": {
                **as_coco(TRAIN),
                "categories": MANY,
                "annotations": [
                    {"image_id": 0, "category_id": x["id"], "bbox": [1, 1, 5, 5]} for x in MANY
                ],
            }
        },
        "data",
        "up to 10,000",
        "merge",
    ),
    ("voc", {XML: cut_off}, XML, "cut off", "Correct"),
    ("voc", {XML: LAUGHS}, XML, "entities", "Write them out"),
    ("voc", {XML: LAUGHS.encode("utf-16")}, XML, "entities", "Write them out"),
    ("voc", {XML: "<a>" * 10**6}, XML, "cut off", "Correct"),
    ("voc", {XML: sparse(33)}, XML, "32 MB", "the right file"),
    ("voc", {XML: os.unlink}, IMAGE, "no XML file", "Add"),
    ("yolo", {TEXT: "0 20 20 8 8"}, TEXT, "not fractions", "Correct"),
    ("yolo", {TEXT: "0 .5 .5 .1"}, TEXT, "fewer than five", "Correct"),
    ("yolo", {TEXT: "cat .5 .5 .1 .1"}, TEXT, "'cat'", "Correct"),
    ("yolo", {"data.yaml": "names: [a, b]"}, TEXT, "has no name", "Correct"),
    ("yolo", {"data.yaml": "names: [a, b"}, "data.yaml", "not YAML", "Correct"),
    ("yolo", {"data.yaml": "a: &a [x]\nnames: [*a, *a]"}, "data.yaml", "alias", "Write"),
    ("yolo", TURNED, N, "either way up", "--drawn-on"),
    ("table", {"labels.xlsx": b"PK"}, "labels.xlsx", "spreadsheet's own", "Save it as CSV"),
    ("table", {"labels.csv": f"file,label\n{ROWS}{N}.png,1"}, N, "more than one label", "Keep one"),
    ("table", {"labels.csv": f"file,label\n{ROWS}gone.png,1"}, "gone.png", "is not in", "Correct"),
    (
        "table",
        {"": lambda x: write_masks(x, "masks/{n}.png", "images/{n}.png")},
        "masks/",
        "holds masks",
        "train-seg",
    ),
]


@pytest.mark.parametrize(
    ("start", "changes", "file", "cause", "remedy"), CASES, ids=[f"{x[0]}: {x[3]}" for x in CASES]
)
def test_it_is_named_before_training(
    tmp_path, backbone, refused, start, changes, file, cause, remedy
):
    (command, write), data, run = START[start], tmp_path / "data", tmp_path / "run"
    write(data)
    for name, change in changes.items():
        change(data / name) if callable(change) else put(data / name, change)
    messages = [refused(command, "--data", data, "--backbone", backbone, "--work-dir", run)]
    task = {"train-det": ["--task", "detection"], "linear-eval": ["--task", "readout"]}
    messages.append(refused("check", data, "--out", tmp_path / "out", *task.get(command, [])))
    for message in messages:
        assert [part for part in (file, cause, remedy) if part not in message] == [], message
    assert not run.exists()
