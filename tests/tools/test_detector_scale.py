"""A detector sees every image at the scale that it learnt."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from darts import write_darts
from PIL import Image
from samples import QUICK_DETECTOR, tiny_defaults
from torchvision.ops import box_iou

import qd4v
from qd4v_dense.det.rcnn import QDRCNN

pytestmark = pytest.mark.lengthy


@pytest.fixture
def inputs(monkeypatch):
    """The width and height of everything that a detector has been given."""
    sizes, detect = [], QDRCNN.detect

    def noted(model, entries, *rest):
        sizes.extend(tuple(entry["image"].shape[:0:-1]) for entry in entries)
        return detect(model, entries, *rest)

    monkeypatch.setattr(QDRCNN, "detect", noted)
    return sizes


def best_boxes(file, image):
    session = onnxruntime.InferenceSession(str(file))
    return session.run(["boxes"], {"picture": np.asarray(image)[None]})[0][:3]


def test_plain_detectors_find_in_a_mosaic_what_they_find_in_its_tiles(det_run, voc, tmp_path):
    model, tile = qd4v.load(det_run), Image.open(voc / "JPEGImages" / "scene_0000.jpg")
    alone = model(tile).boxes[0]
    mosaic = Image.fromarray(np.tile(tile, (4, 3, 1)))
    file = qd4v.export(det_run, out=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(str(file))
    (in_onnx,) = session.run(["boxes"], {"picture": np.asarray(mosaic)[None]})
    copies = [alone + np.tile(np.multiply(place, tile.size), 2) for place in np.ndindex(3, 4)]
    for boxes in (model(mosaic).boxes, in_onnx):
        ious = box_iou(torch.tensor(np.array(copies)), torch.tensor(boxes))
        assert (ious.amax(dim=1) > 0.5).sum() >= 10


@pytest.mark.parametrize("size", [(48, 40), (130, 120), (140, 30), (96, 64)])
def test_an_image_that_is_not_cut_keeps_the_scale_of_the_training_images(shapes_run, inputs, size):
    qd4v.load(shapes_run)(Image.new("RGB", size))
    assert inputs == [size]


def test_onnx_keeps_that_scale_too(shapes_run, darts, tmp_path):
    crop = Image.open(darts / "images" / "test" / "test_0.png").crop((0, 8, 50, 56))
    found = best_boxes(qd4v.export(shapes_run, out=tmp_path / "model.onnx"), crop)
    assert found[0] == pytest.approx(qd4v.load(shapes_run)(crop).boxes[0], abs=0.3)
    assert found[0] != pytest.approx(qd4v.load(shapes_run, tile=0)(crop).boxes[0], abs=0.3)


def write_scenes_of_mixed_sizes(root):
    """The same darts, with every third training image and its labels enlarged three times."""
    write_darts(root, {"train": 8, "val": 2, "test": 2}, (96, 64))
    path = root / "annotations" / "instances_train.json"
    document = json.loads(path.read_text())
    for entry in document["images"][::3]:
        image = root / "images" / "train" / entry["file_name"]
        Image.open(image).resize((288, 192)).save(image)
        entry.update(width=288, height=192)
    for entry in document["annotations"]:
        factor = 1 if entry["image_id"] % 3 else 3
        entry.update(bbox=[factor * x for x in entry["bbox"]], segmentation=[], keypoints=[])
    path.write_text(json.dumps(document))


def test_whole_scenes_of_mixed_sizes_are_resized_in_one_pass(tmp_path, monkeypatch, inputs, caplog):
    tiny_defaults(tmp_path, monkeypatch)
    write_scenes_of_mixed_sizes(tmp_path / "data")
    run, options = tmp_path / "run", {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 1, "QD4V.VIEWS": 1}
    qd4v.train_det(data=tmp_path / "data", work_dir=run, preset="fast", cfg_options=options)
    Image.new("RGB", (600, 400)).save(tmp_path / "large.png")
    inputs.clear()
    qd4v.predict(run, tmp_path / "large.png", out=tmp_path / "out")
    assert inputs == [(144, 96)]
    assert "taken as whole scenes" in caplog.text
    assert "were resized as whole scenes" in caplog.text
    inputs.clear()
    qd4v.load(run, whole_scenes=False)(tmp_path / "large.png")
    assert inputs[0] == (144, 144)
    assert len(inputs) > 30


def test_the_user_can_say_that_a_large_image_is_a_whole_scene(shapes_run, inputs):
    qd4v.load(shapes_run, whole_scenes=True)(Image.new("RGB", (600, 400)))
    assert inputs == [(96, 64)]
    with pytest.raises(qd4v.InputError, match="Leave out one"):
        qd4v.load(shapes_run, whole_scenes=True, tile=64)
