"""Whatever is done to a file, its reader gives a result or a clear error.

For a long run: ``pytest tests/test_parsers.py --hypothesis-profile=long``.
"""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from exports import as_box_table, as_cvat, as_studio, as_studio_min, as_via, cvat_shapes
from forms import (
    COLOURS,
    ITEMS,
    NAMES,
    as_coco,
    as_labelme,
    as_xml,
    as_yolo,
    put,
    read_detection,
    read_segmentation,
    with_palette,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks
from samples import turned
from scipy.io import savemat

from qd4v_core.data.decoding.survey import look_at
from qd4v_core.data.finding.files import tidy_name
from qd4v_core.errors import InputError, all_at_once
from qd4v_core.progress import log
from qd4v_dense.data.boxes.run_lengths import coco_bitmap
from qd4v_dense.data.masks.census import _histogram
from qd4v_dense.data.masks.class_lists import read_class_list
from qd4v_pretrain.data.folders import read_folder
from qd4v_tools.divisions import find_divisions
from qd4v_tools.readout.data.sources import Source

A, B = (item._replace(stem=stem) for item, stem in zip(ITEMS, "ab", strict=False))


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def leeds():
    file = io.BytesIO()
    savemat(file, {"joints": np.ones((14, 3, 2))})
    return file.getvalue()


def readout(root):
    with all_at_once():
        data = Source(root).read()
    for image in data.images:
        image.read()


def pretraining(root):
    read_folder(root, 0, find_divisions=lambda tree: find_divisions(tree, 0))


def one_image(root):
    look_at(root / "images" / "a.png")


POSED = as_coco([A, B])
for entry in POSED["annotations"]:
    entry["keypoints"] = [5, 6, 2, 0, 0, 0]
PHOTO, BOTH = Image.fromarray(A.pixels), (read_detection, read_segmentation)
DRAWN = {
    "flags": {"night": True},
    "shapes": [
        {"label": "a", "shape_type": kind, "points": [[9, 9], [20, 14]], "group_id": 1}
        | {"mask": base64.b64encode(encoded(Image.new("L", (12, 6), 1), "PNG")).decode()}
        for kind in ("circle", "linestrip", "mask")
    ],
}
MASKS = {"masks/a.png": A.mask, "masks/b.png": B.mask}
YOLO = {"labels/a.txt": as_yolo(A, True), "labels/b.txt": as_yolo(B, True)}
TABLE = "\n".join(f"{name},{r},{g},{b}" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True))

# The file that is changed, its content, the files beside it, and who reads them.
FILES = {
    "xml": ("labels/a.xml", as_xml(A), {"labels/b.xml": as_xml(B)}, [read_detection]),
    "coco": ("a set.json", as_coco([A, B]), {}, BOTH),
    "packed runs": ("a set.json", as_coco([A, B], outline="packed"), {}, BOTH),
    "runs": ("a set.json", as_coco([A, B], outline="runs"), {}, BOTH),
    "labelme": ("images/a.json", as_labelme(A), {"images/b.json": as_labelme(B)}, BOTH),
    "labelme's other shapes": ("images/a.json", DRAWN, {"images/b.json": as_labelme(B)}, BOTH),
    "cvat": ("a set.xml", as_cvat([A, B], cvat_shapes("box", "polygon", "mask")), {}, BOTH),
    "via": ("a set.json", as_via([A, B], project=True), {}, [*BOTH, readout]),
    "label studio": ("a set.json", as_studio([A])[0], {}, [*BOTH, readout]),
    "label studio's short form": ("a set.json", as_studio_min([A])[0], {}, BOTH),
    "boxes": ("a set.csv", as_box_table([A, B]), {}, [read_detection, readout, pretraining]),
    "one-hot": ("_classes.csv", "filename, x, y\na.png, 1, 0\nb.png, 0, 1", {}, [readout]),
    "splits": ("splits.json", {"train": ["a"], "val": ["b"]}, MASKS, [read_segmentation]),
    "yolo": ("labels/a.txt", as_yolo(A) + as_yolo(A, True), YOLO, BOTH),
    "yaml": ("data.yaml", "train: images\nval: [x/v.txt]\nnames: {0: a, 1: b, 2: c}", YOLO, BOTH),
    "names": ("classes.txt", "0 a\n1 b\n2 c\n3 d", MASKS, [read_segmentation]),
    "colours": ("class_dict.csv", "name,r,g,b\n" + TABLE, MASKS, [read_segmentation]),
    "classes": ("classes.json", dict(zip(NAMES, COLOURS, strict=True)), MASKS, [read_segmentation]),
    "list": ("train.txt", "images/a.png masks/a.png\nb\n", MASKS, [read_segmentation]),
    "mask": ("masks/a.png", encoded(with_palette(A.mask), "GIF"), MASKS, [read_segmentation]),
    "deep mask": (
        "masks/a.png",
        encoded(Image.fromarray(A.mask).convert("I"), "TIFF"),
        MASKS,
        [read_segmentation],
    ),
    "csv": (
        "labels.csv",
        'Title\nfile;x;"y, m";split\na.png;1,5;2;train\nb;;3e2;val',
        {},
        [readout],
    ),
    "keypoints": ("poses.json", POSED, {}, [readout]),
    "leeds": ("joints.mat", leeds(), {"train.txt": "1", "images/1.png": A.pixels}, [readout]),
    **{
        kind: ("images/a.png", encoded(PHOTO, kind, exif=turned(6)), {}, [one_image])
        for kind in ("JPEG", "PNG", "TIFF", "WEBP", "BMP")
    },
}
TOKENS = st.sampled_from(
    [
        b"",
        b"-",
        b"0",
        b"9" * 30,
        b"1e999",
        b"nan",
        b"\0",
        b"\n",
        b" ",
        b"\xff",
        *(bytes([x]) for x in b'"[]{}<>&,.;:#%/\\*'),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1/\0\ud800", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=7)
        | st.dictionaries(st.sampled_from(["id", "counts", "size"]), inner)
    ),
    max_leaves=8,
)


@pytest.fixture(scope="module", autouse=True)
def log_is_not_captured():
    """A warning may quote a lone surrogate, which xdist cannot send on with the test's result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "disabled", True)
        yield


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    made = {}
    for kind, (_, _, others, _) in FILES.items():
        made[kind] = root = tmp_path_factory.mktemp("parsers")
        for name, content in {"images/a.png": A.pixels, "images/b.png": B.pixels, **others}.items():
            put(root / name, content)
    return made


def assert_read_or_refused(root, readers):
    for read in readers:
        try:
            read(root)
        except InputError as error:
            assert root.name in str(error) or "setting" in str(error)


@pytest.mark.parametrize("kind", FILES)
def test_the_files_are_whole_to_begin_with(roots, kind):
    name, content, _, readers = FILES[kind]
    put(roots[kind] / name, content)
    assert readers[0](roots[kind]) != []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FILES)
@given(
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 6), TOKENS | st.binary(max_size=4)),
        min_size=1,
        max_size=3,
    )
)
def test_any_bytes(roots, kind, edits):
    name, content, _, readers = FILES[kind]
    raw = put(roots[kind] / name, content).read_bytes()
    for where, length, junk in edits:
        start = int(where**2 * len(raw))  # headers matter most
        raw = raw[:start] + junk + raw[start + (len(junk) if length > 3 else length) :]
    put(roots[kind] / name, raw)
    assert_read_or_refused(roots[kind], readers)


@pytest.mark.parametrize(
    "kind", [kind for kind, file in FILES.items() if isinstance(file[1], dict)]
)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), VALUES, st.booleans())
def test_any_value_in_json(roots, kind, route, value, remove):
    name, content, _, readers = FILES[kind]
    node = document = json.loads(json.dumps(content))
    for step in route:
        if node and isinstance(node, dict | list):
            parent, key = (
                node,
                list(node if isinstance(node, dict) else range(len(node)))[step % len(node)],
            )
            node = parent[key]
    if remove:
        del parent[key]
    else:
        parent[key] = value
    put(roots[kind] / name, document)
    assert_read_or_refused(roots[kind], readers)


def test_a_mat_file_that_crashes_scipy_is_refused(roots):
    raw = bytearray(leeds())
    raw[raw.index(b"joints") + 8] = 0  # the type of its numbers
    put(roots["leeds"] / "joints.mat", bytes(raw))
    with pytest.raises(InputError, match="no readable 'joints'"):
        readout(roots["leeds"])


FOLDERS = st.lists(st.sampled_from(["train", "val", "images", "masks", "labels", "x"]), max_size=3)
LEAVES = st.sampled_from(
    ["a.png", "b.png", "a_mask.png", "a.xml", "a.txt", "a.json", "train.txt", "val.txt"]
)


@given(st.lists(st.tuples(FOLDERS, LEAVES), max_size=8))
def test_any_tree(tmp_path_factory, files):
    root = tmp_path_factory.getbasetemp() / "tree"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    contents = {"png": A.mask, "xml": as_xml(A), "json": as_labelme(A), "txt": "a"}
    for folders, name in files:
        put(
            root.joinpath(*folders, name),
            as_yolo(A) if name == "a.txt" else contents[name.split(".")[1]],
        )
    assert_read_or_refused(root, [*BOTH, readout, pretraining])


@given(
    st.lists(
        st.text(st.characters(categories=["L"]), min_size=1).map(tidy_name), min_size=1, unique=True
    ),
    st.sampled_from(["{n}", "{i} {n}", "{n};{i}", "{i}: {n}"]),
)
def test_class_lists_give_their_names_back(tmp_path_factory, names, line):
    text = "\n".join(line.format(n=name, i=3 * i) for i, name in enumerate(names))
    listed = read_class_list(put(tmp_path_factory.getbasetemp() / "classes.txt", text))
    assert listed.names == names
    assert listed.values == (None if line == "{n}" else [3 * i for i in range(len(names))])


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 60), st.floats(0, 1))
def test_run_lengths_and_histograms_are_the_libraries(seed, width, height, share):
    mask = np.asfortranarray(np.random.default_rng(seed).random((height, width)) < share)
    assert np.array_equal(
        coco_bitmap(coco_masks.encode(mask), (width, height)).on((width, height)), mask
    )
    values, counts = np.unique(mask.cumsum(axis=0), return_counts=True)
    assert _histogram(mask.cumsum(axis=0)) == dict(zip(values, counts, strict=True))
