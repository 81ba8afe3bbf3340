"""Images that nobody has labelled are left out, and those that show no object are kept."""

import json

import numpy as np
import pytest
from exports import as_cvat, as_studio_min, as_via, cvat_shapes
from forms import (
    ITEMS,
    NAMES,
    as_coco,
    as_labelme,
    as_xml,
    as_yolo,
    put,
    read_detection,
    read_segmentation,
)
from samples import QUICK_DETECTOR

import qd4v
from qd4v_core.errors import InputError


def frames(empty, count=20, name="frame_{}"):
    """Each has pixels of its own, and those whose numbers are in `empty` have no object."""
    chance = np.random.default_rng(0)
    return [
        ITEMS[number % len(ITEMS)]._replace(
            split="train",
            stem=name.format(number),
            pixels=chance.integers(0, 256, ITEMS[0].pixels.shape, np.uint8),
            **({"boxes": []} if number in empty else {}),
        )
        for number in range(count)
    ]


def polygons(item):
    return cvat_shapes(*["polygon"] * len(item.boxes))(item)


def yolo(item):
    return as_yolo(item, polygons=True)


def each(suffix, convert, only_labelled=False):
    def files(items):
        return {
            f"labels/{x.stem}{suffix}": convert(x) for x in items if x.boxes or not only_labelled
        }

    return files


def json_min(items):
    rows = as_studio_min(items)
    waiting = {"annotator": "", "annotation_id": None, "lead_time": None}
    return [x if x["label"] else {"image": x["image"], "id": x["id"], **waiting} for x in rows]


LISTED = {
    "CVAT": lambda items: {"annotations.xml": as_cvat(items, polygons)},
    "COCO": lambda items: {"annotations.json": as_coco(items)},
    "VIA": lambda items: {"via.json": as_via(items)},
    "YOLO's empty files": each(".txt", yolo),
    "YOLO's missing files": each(".txt", yolo, only_labelled=True),
    "VOC's empty files": each(".xml", as_xml),
}
NEED_FILES = {
    "VOC's missing files": each(".xml", as_xml, only_labelled=True),
    "LabelMe's missing files": each(".json", as_labelme, only_labelled=True),
}
FORMS = {**LISTED, **NEED_FILES, "JSON-MIN": lambda items: {"export.json": json_min(items)}}
UNFINISHED = {
    "the second half": range(10, 20),
    "the last fifth": range(16, 20),
    "every other frame": range(0, 20, 2),
}


def write(root, form, items):
    for item in items:
        put(root / "images" / f"{item.stem}.png", item.pixels)
    for name, content in FORMS[form](items).items():
        put(root / name, content)
    if "YOLO" in form:
        put(root / "obj.names", "\n".join(NAMES[1:]))
    return root


def assert_reads(root, form, expected):
    """For detection and, where the form has outlines, for segmentation."""
    boxes = sorted((pixels, own) for _, pixels, own in read_detection(root))
    assert boxes == sorted((item.pixels.tolist(), item.boxes) for item in expected)
    if "VOC" not in form:
        masks = sorted((pixels, np.any(mask)) for _, pixels, mask in read_segmentation(root)[1])
        assert masks == sorted((item.pixels.tolist(), bool(item.boxes)) for item in expected)


def labelled(items):
    return [item for item in items if item.boxes]


@pytest.mark.parametrize("empty", UNFINISHED)
@pytest.mark.parametrize("form", FORMS)
def test_frames_that_are_not_labelled_yet_are_left_out(tmp_path, form, empty):
    items = frames(UNFINISHED[empty])
    assert_reads(write(tmp_path, form, items), form, labelled(items))


@pytest.mark.parametrize("empty", [(3, 11), (18, 19)])
@pytest.mark.parametrize("form", LISTED)
def test_a_few_negatives_are_background(tmp_path, caplog, form, empty):
    assert_reads(write(tmp_path, form, frames(empty)), form, frames(empty))
    assert "Left out" not in caplog.text


def test_negatives_that_lie_at_random_are_kept(tmp_path):
    for seed in range(10):
        items = frames(np.random.default_rng(seed).choice(40, 8, replace=False).tolist(), 40)
        assert len(read_detection(write(tmp_path / str(seed), "COCO", items))) == 40


def test_a_negative_in_the_finished_part_is_kept(tmp_path):
    items = frames([4, *range(10, 20)])
    assert_reads(write(tmp_path, "CVAT", items), "CVAT", items[:10])


def test_the_files_own_order_counts(tmp_path):
    items = frames(range(16, 20))
    items = [item._replace(stem=f"{7 * number % 20:02}") for number, item in enumerate(items)]
    assert_reads(write(tmp_path, "VIA", items), "VIA", items[:16])


def test_a_small_split_follows_a_large_one_that_is_unfinished(tmp_path):
    items = frames([*range(12, 17), 19])
    write(tmp_path / "train", "COCO", items[:17])
    write(tmp_path / "val", "COCO", items[17:])
    assert_reads(tmp_path, "COCO", labelled(items))


def test_a_task_of_a_project_that_nobody_began_is_left_out(tmp_path):
    items = frames(range(8, 12))
    text = as_cvat(items, polygons)
    for number in range(20):
        text = text.replace(f'<image id="{number}"', f'<image task_id="{number // 4}"')
    put(write(tmp_path, "CVAT", items) / "annotations.xml", text)
    assert_reads(tmp_path, "CVAT", labelled(items))


def test_negatives_that_are_named_or_tagged_are_kept(tmp_path):
    items = frames(range(10, 20))
    named = [x if x.boxes else x._replace(stem=f"negative_{x.stem}") for x in items]
    assert_reads(write(tmp_path / "a", "COCO", named), "COCO", named)
    tagged = as_cvat(items, lambda item: polygons(item) or '<tag label="nothing"/>')
    put(write(tmp_path / "b", "CVAT", items) / "annotations.xml", tagged)
    assert_reads(tmp_path / "b", "CVAT", items)


def test_json_mins_submitted_row_with_no_region_is_background(tmp_path):
    items = frames([1, 2], 4)
    rows = json_min(items)
    rows[1].update(annotator=1, annotation_id=7, lead_time=2.0)
    put(write(tmp_path, "JSON-MIN", items) / "export.json", rows)
    assert_reads(tmp_path, "JSON-MIN", [items[0], items[1], items[3]])


def test_yolos_polygons_for_some_images_leave_the_others_out(tmp_path):
    form, items = "YOLO's missing files", frames([2, 5], 8)
    assert_reads(write(tmp_path / "a", form, items), form, labelled(items))
    items = frames([2])
    put(
        tmp_path / "b" / "data.yaml",
        "skip_if_label_file_missing: true\nnames: [café, no, wet floor]",
    )
    assert len(read_detection(write(tmp_path / "b", form, items))) == 19


def checked(root, key=None, value=None):
    options = {key: value} if key else {}
    return qd4v.check(root, out=root.parent / "check", cfg_options=options)


@pytest.mark.parametrize("key", ["dataset.empty_images", "QD4V.DATA.EMPTY_IMAGES"])
@pytest.mark.parametrize("form", ["COCO", "YOLO's missing files", *NEED_FILES])
def test_the_warning_says_how_to_keep_them_as_negatives(tmp_path, form, key):
    root = write(tmp_path / "data", form, frames(range(10, 20)))
    found = checked(root)
    assert found["images"] == {"train": 10}
    assert any("Left out 10 of 20" in text and key in text for text in found["warnings"])
    assert checked(root, key, "background")["images"] == {"train": 20}


@pytest.mark.parametrize("form", NEED_FILES)
def test_one_missing_file_is_refused_until_the_user_chooses(tmp_path, form):
    root = write(tmp_path / "data", form, frames([7]))
    with pytest.raises(InputError, match=r"(?s)empty_images=background.*frame_7"):
        checked(root)
    assert checked(root, "dataset.empty_images", "unlabelled")["images"] == {"train": 19}
    with pytest.raises(InputError, match="must be auto or background or unlabelled"):
        checked(root, "dataset.empty_images", "skip")


@pytest.mark.lengthy
@pytest.mark.parametrize(("setting", "count"), [("auto", 12), ("background", 20)])
def test_training_and_evaluating_follow_the_setting(tmp_path, backbone, setting, count):
    items = frames(range(12, 20))
    write(tmp_path / "data" / "train", "COCO", frames([], 12, "other_{}"))
    flipped = [item._replace(pixels=255 - item.pixels) for item in items]
    write(tmp_path / "data" / "val", "COCO", flipped)
    common = {"data": tmp_path / "data", "backbone": backbone, "device": "cpu"}
    quick = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 2, "QD4V.DATA.EMPTY_IMAGES": setting}
    qd4v.train_det("boxes_qd.yaml", **common, work_dir=tmp_path / "det", cfg_options=quick)
    qd4v.train_seg(
        "folder_qd.py",
        **common,
        work_dir=tmp_path / "seg",
        cfg_options={"dataset.empty_images": setting},
    )
    for run in (tmp_path / "det", tmp_path / "seg"):
        assert json.loads((run / "metrics.json").read_text())["images"]["report"] == count
        assert qd4v.evaluate(run, device="cpu")["images"]["report"] == count
