import re

import pytest
from forms import ITEMS, as_coco, as_labelme, put, read_detection, write_each, write_images
from PIL import Image
from samples import turned

from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import InputError
from qd4v_dense.data.boxes.data import check_boxes, fingerprint_boxes, read_boxes
from qd4v_dense.data.boxes.records import Box, Labelled
from qd4v_tools.scenes import draw_scene, write_voc_scenes

NAMES = ["ball", "house", "tree"]


def truths_of(root):
    data = read_boxes(root)
    return check_boxes(data.splits, data.class_names()).truths


def digests(root):
    return {name: fingerprint_boxes(truths) for name, truths in truths_of(root).items()}


def rewrite(root, pattern, replacement, files="*.xml"):
    for path in root.rglob(files):
        path.write_text(re.sub(pattern, replacement, path.read_text()))


def test_vocs_corners_count_from_one(voc):
    expected = [list(box) for _, box in draw_scene((128, 96), 0)[2]]
    assert truths_of(voc)["train"][0].boxes.tolist() == expected


@pytest.mark.parametrize(
    ("pattern", "replacement", "files"),
    [
        (r"<(pose|truncated)>\w+</\w+>|<difficult>0</difficult>|<size>.*</size>", "", "*.xml"),
        (r"(<[xy]m..>\d+)", r"\1.0", "*.xml"),
        (r"<name>(\w+)", r"<name>\n  \1 ", "*.xml"),
        (r"<width>\d+", "<width>0", "*.xml"),
        (r"</bndbox>", "</bndbox><part><name>hand</name><bndbox/></part>", "*.xml"),
        ("^", "\ufeff", "*.xml"),
        ("\n", ".JPG\r\n\r\n", "*.txt"),
        ("^", "\ufeff", "*.txt"),
    ],
)
def test_ordinary_forms_of_voc_give_the_same_result(voc, own_voc, pattern, replacement, files):
    rewrite(own_voc, pattern, replacement, files)
    (own_voc / "Annotations" / "._scene_0000.xml").write_bytes(b"\0\5")
    assert digests(own_voc) == digests(voc)


def test_a_devkit_trains_on_both_years_and_tests_on_2007(tmp_path):
    kit = tmp_path / "VOCdevkit"
    write_voc_scenes(kit / "VOC2007", {"trainval": 3, "test": 2, "val": 1}, (64, 48))
    write_voc_scenes(kit / "VOC2012", {"trainval": 4, "test": 1}, (64, 48), seed=10)
    for root, train in [(tmp_path, 7), (kit, 7), (kit / "VOC2007", 3)]:
        data = read_boxes(root)
        assert {name: len(x) for name, x in data.splits.items()} == {"train": train, "test": 2}
        assert data.rule == "voc07"
    assert read_boxes(kit / "VOC2012").rule == "coco"


def test_boxes_are_dropped_or_clipped_and_counted(voc, caplog):
    first, second = sorted((voc / "JPEGImages").iterdir())[:2]
    corners = [(5, 5, 5, 9), (9, 9, 3, 3), (200, 5, 300, 9), (-9, 5, 20, 200), (1, 2, 3, 4)]
    boxes = [Box("a", x) for x in corners]
    items = [Labelled(first, voc, None, boxes), Labelled(second, voc, None, [])]
    some, none = check_boxes({"train": items}, ["a"]).truths["train"]
    assert (some.boxes.tolist(), none.boxes.shape) == ([[0, 5, 20, 96], [1, 2, 3, 4]], (0, 4))
    for count in ("no area: 3", "at the edge: 1", "no box: 1"):
        assert count in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_stay_on_their_objects_whatever_the_orientation(tmp_path, orientation):
    stored, path = Image.new("L", (40, 30)), tmp_path / "a.png"
    stored.paste(255, (2, 5, 12, 9))
    stored.save(path, exif=turned(orientation))
    upright = read_image(path)
    for size, box in [(stored.size, stored.getbbox()), (upright.size, upright.getbbox())]:
        items = {"train": [Labelled(path, path, size, [Box("a", box)])]}
        if orientation in (2, 3, 4):
            with pytest.raises(InputError, match="either way up"):
                check_boxes(items, ["a"])
        else:
            assert check_boxes(items, ["a"]).truths["train"][0].boxes.tolist() == [
                list(upright.getbbox())
            ]


@pytest.mark.parametrize(
    ("pattern", "replacement", "files", "cause"),
    [
        ("</annotation>", "", "scene_000[12].xml", r"0001.xml: is cut off(.|\n)*0002.xml"),
        (r"<xmin>\d+", "<xmin>nan", "scene_0001.xml", "not finite"),
        (r"<xmin>\d+", "<xmin>", "scene_0001.xml", "no bndbox/xmin"),
        (r"<name>\w+", "<name>", "scene_0001.xml", "no name"),
        ("<width>128", "<width>256", "scene_0001.xml", "at the image's size"),
        ("^", '<!DOCTYPE a [<!ENTITY b "c">]>', "scene_0001.xml", "defines entities"),
        ("^", "scene_0000\n", "test.txt", "in train and again in test"),
        ("^", "lost\n", "test.txt", "test.txt: lost: is not in"),
    ],
)
def test_a_mistake_in_voc_is_named(own_voc, pattern, replacement, files, cause):
    rewrite(own_voc, pattern, replacement, files)
    with pytest.raises(InputError, match=cause):
        truths_of(own_voc)


def test_an_unknown_class_and_an_unknown_layout_are_explained(voc, scenes):
    with pytest.raises(InputError, match=r"'tree'\. Did you mean 'trees'"):
        check_boxes(read_boxes(voc).splits, ["ball", "house", "trees"])
    with pytest.raises(InputError, match="VOC's XML, YOLO's text"):
        read_boxes(scenes)


@pytest.mark.parametrize("name", ["all.json", "annotations/all.json"])
def test_one_coco_file_is_read_by_its_path_and_outlines_stand_in_for_boxes(tmp_path, name):
    write_images(tmp_path, "images/{n}.png")
    document = as_coco(ITEMS)
    for entry in document["annotations"]:
        del entry["bbox"]
    put(tmp_path / name, document)
    found = [sorted(boxes) for _, _, boxes in read_detection(tmp_path / name)]
    assert sorted(found) == sorted(item.boxes for item in ITEMS)


def test_a_labelme_circle_gives_the_box_around_it(tmp_path):
    circle = {"label": "ball", "shape_type": "circle", "points": [[20, 15], [23, 19]]}
    write_each(tmp_path, "{n}.json", "{n}.png", lambda x: {**as_labelme(x), "shapes": [circle]})
    assert read_detection(tmp_path)[0][2] == [("ball", pytest.approx((15, 10, 25, 20)))]
