"""What ``predict --format`` writes is read back as a data set, and compared with the model's."""

import json
import shutil

import numpy as np
import pytest
from box_samples import load_detector, save_changed
from PIL import Image
from pycocotools.coco import COCO
from samples import write_image
from seg_samples import save_segmenter

import qd4v
from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.masks.polygons import paint
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.predict import FORMATS

NAMES = ["=1+1", "<b> & 'é\"", "no", "007", "a, b", "#: c"]
PLACES = {"voc": "JPEGImages", "labelme": ""}


@pytest.fixture(scope="module")
def oddly_named(seg_run, tmp_path_factory):
    segmenter, run = load_segmenter(seg_run), tmp_path_factory.mktemp("named")
    segmenter.cfg["dataset"]["classes"] = NAMES
    save_segmenter(segmenter, run)
    return run


def write(run, images, tmp_path, key, **flags):
    """The data set, and each image's own result by its name there."""
    source, out = tmp_path / "in", tmp_path / "out"
    (source / "b c").mkdir(parents=True)
    paths = sorted(images.iterdir())
    for path, name in zip(paths, ("à <1> & 'x'.v2", "b c/=2", "003"), strict=False):
        shutil.copy(path, source / (name + path.suffix))
    assert all(x.is_file() for x in qd4v.predict(run, source, out=out, format=key, **flags))
    shutil.copytree(source, home := out / PLACES.get(key, "images"), dirs_exist_ok=True)
    model = qd4v.load(run, **flags)
    return out, {home / x.relative_to(source): model(x) for x in source.rglob("*.*g")}


def objects_in(out, classes, masks=False, keypoints=()):
    data = read_boxes(out, ["train"], "auto", bool(keypoints))
    return check_boxes(data.splits, classes, "auto", None, masks, keypoints).truths["train"]


@pytest.mark.parametrize("key", [x for x in FORMATS if x != "voc"])
def test_regions_come_back_under_their_names(oddly_named, scenes, tmp_path, key):
    out, results = write(oddly_named, scenes / "images/test", tmp_path, key)
    found = qd4v.check(out, out=tmp_path / "checked", task="segmentation")
    assert found["images"] == {"train": 3}
    assert set(found["classes"]) <= set(NAMES)
    for item in read_boxes(out, ["train"], "auto").items:
        mask, names, _ = paint(item, "auto")
        assert (np.array(names)[mask] != np.array(NAMES)[results[item.image].mask]).mean() < 0.02


def test_vocs_masks_are_exact(seg_run, oddly_named, scenes, tmp_path, refused):
    out, results = write(seg_run, scenes / "images/test", tmp_path, "voc")
    found = qd4v.check(out, out=tmp_path / "checked")
    assert found["classes"] == qd4v.load(seg_run).classes
    masks = np.concatenate([result.mask.ravel() for result in results.values()])
    assert np.abs(found["counts"]["train"] - np.bincount(masks, minlength=6)).sum() < 10
    message = refused("predict", oddly_named, scenes, "--out", tmp_path / "no", "--format", "voc")
    assert "#: c" in message


def test_pycocotools_paints_the_regions(seg_run, scenes, tmp_path):
    out, results = write(seg_run, scenes / "images/test", tmp_path, "coco")
    coco = COCO(out / "annotations.json")
    for number, image in coco.imgs.items():
        found = sum(x["category_id"] * coco.annToMask(x) for x in coco.imgToAnns[number])
        assert (found - 1 != results[out / "images" / image["file_name"]].mask).mean() < 0.02
    assert all(0 < x["score"] <= 1 and x["area"] > 0 for x in coco.anns.values())


@pytest.mark.parametrize("key", FORMATS)
def test_boxes_come_back_within_a_pixel(det_run, voc, tmp_path, key):
    model = qd4v.load(det_run)
    out, results = write(det_run, voc / "JPEGImages", tmp_path, key, min_score=model.threshold)
    counts = qd4v.check(out, out=tmp_path / "checked")["counts"]["train"]
    assert sum(counts) == sum(len(x.boxes) for x in results.values()) > 3
    for truth in objects_in(out, model.classes):
        assert truth.classes.tolist() == results[truth.image].labels.tolist()
        np.testing.assert_allclose(truth.boxes, results[truth.image].boxes, atol=0.51)


def without(run, kind, folder):
    detector = load_detector(run)
    for own in detector.model.detectors:
        delattr(own.roi_heads, f"{kind}_head")
    return save_changed(detector, {f"MODEL.{kind.upper()}_ON": False}, folder)


@pytest.mark.parametrize(
    ("key", "lacks"),
    [
        *((key, None) for key in ("coco", "labelme", "cvat")),
        *((key, "mask") for key in ("yolo", "labelme", "cvat")),
        ("yolo", "keypoint"),
    ],
)
def test_instances_and_keypoints_come_back(shapes_run, darts, tmp_path, key, lacks):
    run = without(shapes_run, lacks, tmp_path / "run") if lacks else shapes_run
    model = qd4v.load(run)
    out, results = write(run, darts / "images/test", tmp_path, key, min_score=model.threshold)
    truths = objects_in(out, model.classes, lacks != "mask", model.keypoint_names)
    assert sum(len(truth.boxes) for truth in truths) >= 3
    for truth in truths:
        result = results[truth.image]
        assert truth.classes.tolist() == result.labels.tolist()
        if lacks != "keypoint":
            np.testing.assert_allclose(
                truth.keypoints[..., :2], result.keypoints[..., :2], atol=0.1
            )
        if lacks == "mask" or key == "coco":
            np.testing.assert_allclose(truth.boxes, result.boxes, atol=0.1)
        for found, mask in zip(
            truth.masks or (), [] if lacks == "mask" else result.masks, strict=True
        ):
            assert (found.on(truth.size) != mask).sum() <= 0.04 * mask.sum()


def test_a_format_that_cannot_hold_it_names_one_that_can(shapes_run, seg_run, tmp_path, refused):
    image, out = write_image(tmp_path / "in/a\x01.png"), ["--out", tmp_path / "out", "--format"]
    for key in ("yolo", "voc"):
        assert "Pass --format coco" in refused("predict", shapes_run, image, *out, key)
    assert r"'a\x01.png'" in refused("predict", seg_run, image, *out, "cvat")
    assert "--map-back" in refused("predict", seg_run, image, *out, "coco", "--map-back")
    assert not (tmp_path / "out").exists()


def test_labelme_files_beside_their_images_are_corrected_and_added_to(det_run, voc, tmp_path):
    images = shutil.copytree(voc / "JPEGImages", tmp_path / "data" / "round 1")
    first, *_ = paths = qd4v.predict(det_run, images, out=images, format="labelme")
    scores = [x["score"] for path in paths for x in json.loads(path.read_text())["shapes"]]
    assert min(scores) >= qd4v.load(det_run).threshold - 1e-4
    first.write_text(edited := json.dumps({**json.loads(first.read_text()), "shapes": []}))
    Image.open(first.with_suffix(".jpg")).rotate(5).save(images / "new.jpg")
    assert len(qd4v.predict(det_run, images, out=images, format="labelme", resume=True)) == 16
    assert first.read_text() == edited
    for root in (images, images.parent):
        assert qd4v.check(root, out=tmp_path / "checked")["images"] == {"train": 16}


def test_pre_labels_inside_a_labelled_data_set_are_not_read(seg_run, own_scenes, tmp_path):
    before = qd4v.check(own_scenes, out=tmp_path / "checked")["counts"]
    qd4v.predict(seg_run, own_scenes / "images/test", out=own_scenes / "guessed", format="voc")
    assert qd4v.check(own_scenes, out=tmp_path / "checked")["counts"] == before
