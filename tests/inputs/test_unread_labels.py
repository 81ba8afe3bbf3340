"""Label files that nobody reads are named, and a foreign format is never taken for another."""

import shutil

import numpy as np
import pytest
from exports import as_csv
from forms import (
    ITEMS,
    MASKS,
    NAMES,
    as_coco,
    as_xml,
    as_yolo,
    place,
    put,
    read_segmentation,
    with_palette,
    write_coco,
    write_each,
    write_images,
    write_masks,
)
from PIL import Image

import qd4v
from qd4v_core.errors import InputError
from qd4v_tools.cli import main

N = ITEMS[0].stem
IMAGE = f"{N}.png"
PANOPTIC = {**as_coco(ITEMS), "annotations": [{"file_name": IMAGE, "segments_info": []}]}
SUPERVISELY = {
    "description": "",
    "tags": [],
    "size": {"height": 32, "width": 48},
    "objects": [{"classTitle": "a", "geometryType": "rectangle", "points": {"exterior": []}}],
}
VOTT = {"asset": {"name": IMAGE}, "regions": [{"tags": ["a"], "boundingBox": {"left": 1}}]}
CREATE_ML = [{"image": IMAGE, "annotations": [{"label": "a", "coordinates": {"x": 9}}]}]
KITTI = "Car 0.00 0 -1.58 5.0 7.3 14.1 20.1 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5"
TRACKS = '<annotations><meta/><track id="0" label="a"><box frame="0"/></track></annotations>'

# The format's name in the message, and its files: `{n}` is each image's name.
FOREIGN = [
    ("Supervisely", {"ann/{n}.png.json": SUPERVISELY, "meta.json": {"projectType": "images"}}),
    (
        "KITTI",
        {"label_2/{n}.txt": KITTI},
    ),
    ("VoTT", {"0a1b2c3d-asset.json": VOTT}),
    (
        "panoptic",
        {
            "annotations/panoptic_train.json": PANOPTIC,
            "annotations/panoptic_train/{n}.png": ITEMS[0].pixels // 128,
        },
    ),
    ("DOTA", {"labelTxt/{n}.txt": "imagesource:GoogleEarth\ngsd:0.1\n1 1 9 1 9 9 1 9 plane 0"}),
    ("DOTA", {"labels/{n}.txt": "1.0 1.0 9.0 1.0 9.0 9.0 1.0 9.0 small-vehicle 0"}),
    ("roLabelImg", {"labels/{n}.xml": "<annotation><object><robndbox/></object></annotation>"}),
    ("MIT's LabelMe", {"{n}.xml": "<annotation><polygon><pt></pt></polygon></annotation>"}),
    ("VisDrone", {"annotations/{n}.txt": "4,8,20,11,1,4,0,0"}),
    ("Create ML", {"_annotations.createml.json": CREATE_ML}),
    (
        "Datumaro",
        {
            "annotations/default.json": {
                "categories": {},
                "items": [{"annotations": [{"label_id": 0}]}],
            }
        },
    ),
    ("CVAT's XML for video", {"annotations.xml": TRACKS}),
    ("VIA 3", {"a.json": {"project": {"vid_list": ["1"]}, "file": {"1": {"fname": IMAGE}}}}),
    ("VIA's CSV", {"a.csv": as_csv([["filename", "region_shape_attributes"], [IMAGE, "{}"]])}),
    ("run lengths", {"train.csv": as_csv([["ImageId", "EncodedPixels"], [IMAGE, "1 3"]])}),
    ("Keras-YOLO", {"_annotations.txt": "a.png 1,2,9,9,0 3,3,8,8,1"}),
    ("WIDER FACE", {"boxes.txt": "0--Parade/a.jpg\n1\n4 3 12 14 0 0 0 0 0 0\n"}),
    ("a list of images", {"all.txt": "img/b.png 3\n", "img/b.png": ITEMS[0].mask}),
    ("GeoJSON", {"labels/{n}.geojson": {"type": "FeatureCollection", "features": []}}),
    ("arrays", {"masks/{n}.npy": b"\x93NUMPY"}),
    ("TFRecords", {"train.tfrecord": b"\1\2"}),
]


@pytest.mark.parametrize(("name", "files"), FOREIGN, ids=[x[0] for x in FOREIGN])
def test_a_foreign_format_is_refused_by_its_name(tmp_path, backbone, refused, name, files):
    data = tmp_path / "data"
    for batch, items in (("one", ITEMS[:4]), ("two", ITEMS[4:])):
        for item in items:
            put(place(data / batch, "img/{n}.png", item), item.pixels)
            for pattern, content in files.items():
                put(place(data / batch, pattern, item), content)
    flags = ["--data", data, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    messages = [refused(command, *flags) for command in ("train-seg", "train-det", "linear-eval")]
    for message in [*messages, refused("check", data, "--out", tmp_path / "out")]:
        assert name in message.replace(str(tmp_path), "")
        assert "export" in message or "save" in message


def yolo(root):
    put(root / "classes.txt", "\n".join(NAMES[1:]))
    return write_each(root, "labels/{s}/{n}.txt", "images/{s}/{n}.png", as_yolo)


def photos(root):
    write_images(root, "images/{s}/{n}.png")


@pytest.mark.parametrize(
    ("write", "name", "content"),
    [
        (write_masks, f"boxes/{N}.xml", as_xml(ITEMS[0])),
        (write_masks, "grades.csv", f"file,grade\n{IMAGE},3"),
        (write_masks, f"depth/train/{N}.png", ITEMS[0].mask),
        (write_coco, "second batch.json", as_coco(ITEMS[:1])),
        (write_coco, "more.json", VOTT),
        (yolo, f"labels/train/{N}.json", SUPERVISELY),
        (yolo, "old labels/gone.json", {"shapes": []}),
        (photos, "mine.json", {IMAGE: [[1, 2, 3, 4]]}),
        (photos, f"images/train/{N}.xml", "<roi/>"),
    ],
)
def test_labels_that_nobody_read_are_named_and_are_not_no_problem(
    tmp_path, capsys, write, name, content
):
    write(data := tmp_path / "data")
    command = ["check", str(data), "--out", str(tmp_path / "out")]
    assert main(command) == 0
    assert capsys.readouterr().out.endswith("No problems.\n")
    put(data / name, content)
    assert main(command) == 0
    said, page = capsys.readouterr().out, (tmp_path / "out" / "check.html").read_text()
    assert "no problems" not in (said + page).lower()
    assert name in said
    assert name in page


def test_training_names_them_too(tmp_path, caplog):
    put(write_masks(tmp_path) / "boxes" / f"{N}.xml", as_xml(ITEMS[0]))
    read_segmentation(tmp_path)
    assert f"Not read: VOC's XML (boxes/{N}.xml)" in caplog.text


def test_notes_and_settings_are_not_taken_for_labels(tmp_path):
    write_masks(data := tmp_path / "data")
    notes = {"README.roboflow.txt": "It has a.png", "notes.json": {"categories": []}}
    notes |= {"config.json": {"size": 3}, f"images/train/{N}.png.aux.xml": "<PAMDataset/>"}
    for name, content in notes.items():
        put(data / name, content)
    assert qd4v.check(data, out=tmp_path / "out")["warnings"] == []


@pytest.mark.parametrize(
    ("images", "masks"), [("{s}/image_2", "{s}/semantic"), ("shots/{s}/a", "drawn/{s}/a")]
)
def test_masks_in_a_folder_of_any_name_are_known_by_their_looks(tmp_path, images, masks):
    write_masks(tmp_path, masks + "/{n}.png", images + "/{n}.png")
    assert read_segmentation(tmp_path)[1] == MASKS


def test_of_two_such_folders_neither_is_guessed(tmp_path):
    write_masks(tmp_path, "first/{n}.png", "shots/{n}.png")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    with pytest.raises(InputError, match=r"(?s)--masks 'first/\*\.png'.*--masks 'second/\*\.png'"):
        read_segmentation(tmp_path)


def test_previews_beside_masks_are_not_masks(tmp_path):
    write_masks(tmp_path)
    for pattern in ("masks/{s}/{n}_color.png", "masks/{s}/{n}_vis.png", "masks_viz/{s}/{n}.jpg"):
        write_images(tmp_path, pattern)
    assert read_segmentation(tmp_path)[1] == MASKS


def test_depth_maps_are_not_masks_and_numbered_objects_are_no_classes(tmp_path):
    ramp = (2 * np.add.outer(np.arange(32), np.arange(48))).astype(np.uint8)
    with pytest.raises(InputError, match="depth"):
        read_segmentation(write_masks(tmp_path, change=lambda _: ramp))
    counts = iter(range(3, 11))
    stripes = np.tile(np.arange(48, dtype=np.uint8) // 4, (32, 1))
    with pytest.raises(InputError, match="a number for each object"):
        read_segmentation(write_masks(tmp_path, change=lambda _: stripes % next(counts)))


def test_one_palette_of_other_colours_is_not_another_class(tmp_path):
    write_masks(tmp_path, change=with_palette)
    odd = with_palette(ITEMS[1].mask, [(0, 0, 0), (200, 30, 30), (128, 128, 128), (9, 99, 9)])
    put(place(tmp_path, "masks/{s}/{n}.png", ITEMS[1]), odd)
    with pytest.raises(InputError, match=r"n1 é\.v2\.png has another palette.*classes\.txt"):
        read_segmentation(tmp_path)
    put(tmp_path / "classes.txt", "\n".join(NAMES))
    assert read_segmentation(tmp_path)[1] == MASKS


def test_own_classes_in_files_named_like_cityscapes(tmp_path):
    masks = "gtFine/{s}/a/{n}_gtFine_labelTrainIds.png"
    write_masks(tmp_path, masks, "leftImg8bit/{s}/a/{n}_leftImg8bit.png")
    assert read_segmentation(tmp_path)[0].classes == ["0", "1", "2", "3"]


def test_the_last_of_256_classes_is_not_lost(tmp_path):
    values = np.arange(256, dtype=np.uint8).repeat(6).reshape(32, 48)
    write_masks(tmp_path, change=lambda _: Image.fromarray(values))
    put(tmp_path / "classes.txt", "\n".join(f"c{number}" for number in range(256)))
    with pytest.raises(InputError, match=r"classes\.txt has 256 classes"):
        read_segmentation(tmp_path)
    assert len(read_segmentation(tmp_path, ignore_index=255)[0].classes) == 255
