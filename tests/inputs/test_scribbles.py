"""Strokes and points, in the forms that LabelMe's and CVAT's documentation give."""

import json

import numpy as np
import pytest
from PIL import Image
from samples import write_image, write_values
from scribbles import scribble

import qd4v
from qd4v_dense.data.masks.data import examine
from qd4v_dense.data.masks.layouts import Layout

LINE, DOT, AREA = [[5, 10], [20, 10], [35, 10]], [[20, 25]], [[0, 0], [10, 0], [10, 10], [0, 10]]


def labelme(root, each):
    for index, shapes in enumerate(each):
        write_image(root / f"{index}.png", seed=index)
        kinds = {1: "point", 3: "linestrip", 4: "polygon"}
        drawn = [{"label": k, "points": x, "shape_type": kinds[len(x)]} for k, x in shapes.items()]
        about = {"imagePath": f"{index}.png", "imageWidth": 40, "imageHeight": 32}
        (root / f"{index}.json").write_text(json.dumps({"shapes": drawn, **about}))
    return root


def cvat(root, each):
    lines, kinds = (
        ["<annotations><version>1.1</version>"],
        {1: "points", 3: "polyline", 4: "polygon"},
    )
    for index, shapes in enumerate(each):
        write_image(root / "images" / f"{index}.png", seed=index)
        lines.append(f'<image id="{index}" name="{index}.png" width="40" height="32">')
        for name, own in shapes.items():
            points = ";".join(f"{x}.00,{y}.00" for x, y in own)
            lines.append(f'<{kinds[len(own)]} label="{name}" occluded="0" points="{points}"/>')
        lines.append("</image>")
    (root / "annotations.xml").write_text("\n".join([*lines, "</annotations>"]))
    return root


def masks_of(root, **settings):
    found = Layout(str(root), **settings).read()
    labels, _ = examine(found, found.splits, {}, False)
    return list(labels.classes), [labels.read(pair) for pair in found.splits["train"]]


@pytest.mark.parametrize("write", [labelme, cvat])
def test_only_what_lies_under_a_stroke_or_a_point_has_a_label(tmp_path, write, caplog):
    root = write(tmp_path / "data", [{"road": LINE, "sky": DOT}] * 4)
    classes, (mask, *_) = masks_of(root)
    assert (classes, mask[10, 12], mask[25, 20], mask[14, 12]) == (["road", "sky"], 0, 1, 255)
    assert 80 < (mask == 0).sum() < 130
    assert "read as scribbles" in caplog.text
    checked = qd4v.check(root, out=tmp_path / "check")
    assert (checked["task"], checked["classes"]) == ("segmentation", classes)
    assert "Left out" not in caplog.text


@pytest.mark.parametrize("write", [labelme, cvat])
def test_an_image_of_areas_alone_is_whole_if_background_is_scribbled(tmp_path, write):
    each = [{"background": LINE, "car": DOT}] * 3 + [{"car": AREA}, {}]
    classes, (first, *_, whole, empty) = masks_of(write(tmp_path, each))
    assert classes == ["background", "car"]
    assert [np.unique(x).tolist() for x in (first, whole, empty)] == [[0, 1, 255], [0, 1], [255]]


def test_lines_of_one_class_are_objects_and_a_setting_overrides_the_guess(tmp_path):
    assert masks_of(labelme(tmp_path / "a", [{"crack": LINE}] * 3))[0] == ["background", "crack"]
    lanes = labelme(tmp_path / "b", [{"lane": LINE, "stud": DOT}] * 3)
    assert masks_of(lanes, scribbles=False)[0] == ["background", "lane", "stud"]
    patches = cvat(tmp_path / "c", [{"car": AREA}, {"road": AREA}])
    assert np.unique(masks_of(patches, scribbles=True)[1][0]).tolist() == [0, 255]


def test_a_broken_stroke_is_named(tmp_path, refused):
    path = cvat(tmp_path / "data", [{"road": LINE, "sky": DOT}] * 3) / "annotations.xml"
    path.write_text(path.read_text().replace("20.00,25.00", "20.00", 1))
    assert "a 'sky' of 0.png cannot be painted" in refused("check", path.parent, "--out", tmp_path)


def test_hairline_scribbles_are_not_taken_for_blurred_edges(tmp_path):
    mask = np.full((32, 40), 255)
    mask[2:8, 2:8], mask[15], mask[20] = 0, 1, 2
    for index in range(3):
        write_image(tmp_path / "images" / f"{index}.png", seed=index)
        write_values(tmp_path / "masks" / f"{index}.png", mask)
    assert len(masks_of(tmp_path)[0]) == 3


def test_scribbled_masks_train_nearly_as_well_as_whole_ones(
    own_scenes, seg_run, backbone, tmp_path, caplog
):
    chance = np.random.default_rng(0)
    for path in [*own_scenes.glob("masks/train/*"), *own_scenes.glob("masks/val/*")]:
        write_values(path, scribble(np.asarray(Image.open(path)), 255, chance))
    metrics = qd4v.train_seg(
        "folder_qd.py", data=own_scenes, backbone=backbone, work_dir=tmp_path / "run"
    )
    assert metrics["fused"] > 0.7 * json.loads((seg_run / "metrics.json").read_text())["fused"]
    assert "as scribbles give" in caplog.text
