import csv
import io
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from samples import turned, write_image

import qd4v
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.scenes import CLASSES, draw_scene

QUIET = """
import logging, os, random, sys, warnings
import numpy, torch, qd4v

def state():
    return (
        list(logging.root.handlers), logging.root.level, logging.getLogger("qd4v").level,
        logging.getLoggerClass(), warnings.showwarning, torch.get_num_threads(),
        torch.is_grad_enabled(), torch.get_rng_state().tolist(), random.getstate(),
        numpy.random.get_state()[1].tolist(), os.listdir(), dict(os.environ), [*warnings.filters],
    )

before = state()
for run in sys.argv[1:]:
    qd4v.load(run)(numpy.zeros((200, 180, 3), "uint8")).plot()
assert not (changed := [i for i, x in enumerate(state()) if x != before[i]]), changed
"""


def from_threads(model, paths):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(model, paths))


def test_a_segmenter_gives_predicts_masks_for_every_form_of_image(seg_run, scenes, tmp_path):
    model, paths = qd4v.load(seg_run), sorted((scenes / "images/test").iterdir())
    written = [
        np.asarray(Image.open(x)) for x in qd4v.predict(seg_run, paths[0].parent, out=tmp_path)
    ]
    assert model.classes == list(CLASSES)
    forms = [paths[0], str(paths[1]), Image.open(paths[2]), np.asarray(Image.open(paths[3]))]
    for results in (from_threads(model, paths), model(forms), model(tuple(forms))):
        for result, mask in zip(results, written, strict=False):
            assert isinstance(result, qd4v.SegmentationResult)
            assert (result.mask == mask).mean() > 0.999
    assert model([]) == []
    assert (results[0].plot().size, results[0].plot().mode) == ((100, 75), "RGB")


def test_a_tensor_is_read_as_an_array(seg_run):
    image = draw_scene((40, 30), 0)[0]
    assert qd4v.load(seg_run)(torch.tensor(np.asarray(image))).image == image


def test_a_run_of_8_bits_refuses_12_in_a_file_of_16(own_run, own_scenes, tmp_path, refused):
    folder, model = own_scenes / "images" / "test", qd4v.load(own_run)
    for seed, path in enumerate(sorted(folder.iterdir()), 900):
        grey = np.asarray(draw_scene((100, 75), seed)[0].convert("L")).astype(np.uint16)
        path.unlink()
        Image.fromarray(grey * 16).save(deep := path.with_suffix(".png"))
    for image in (deep, Image.open(deep)):
        with pytest.raises(qd4v.InputError, match="Convert it to 8 bits"):
            model(image)
    assert "Convert it" in refused("predict", own_run, folder, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "Convert it" in refused("evaluate", own_run, "--data", own_scenes)
    for values in (grey * 257, grey * 0):
        assert np.array_equal(model(Image.fromarray(values)).image.convert("L"), values // 257)


def test_a_grey_array_is_read_as_a_grey_image(seg_run):
    model, grey = qd4v.load(seg_run), draw_scene((40, 30), 0)[0].convert("L")
    for array in (np.asarray(grey), np.asarray(grey)[..., None]):
        assert model(array).image == grey.convert("RGB")


def test_confidence_is_the_probability_of_the_class_whole_and_in_tiles(seg_run):
    image, segmenter = draw_scene((512, 96), 0)[0], load_segmenter(seg_run)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
    scales, biases = torch.tensor([*segmenter.record["fit"]["calibration"].values()])
    with torch.no_grad():
        logits = segmenter.model.fused(segmenter.model.normalise(pixels))[0].permute(1, 2, 0)
    probabilities = (scales * logits.clamp(min=-14) + biases).softmax(dim=2)
    wanted = probabilities.gather(2, logits.argmax(dim=2, keepdim=True))[..., 0]
    for tile, tolerance in ((None, 1e-5), (384, 0.02)):
        found = qd4v.load(seg_run, "cpu", tile=tile)(image).confidence
        assert np.abs(found - wanted.numpy()).mean() < tolerance


def test_a_pil_image_is_read_as_its_file_is(seg_run, tmp_path):
    model, path = qd4v.load(seg_run), write_image(tmp_path / "a.jpg", (60, 31), exif=turned(6))
    assert np.array_equal(model(Image.open(path)).mask, model(path).mask)
    assert model(path).mask.shape == (60, 31)
    for mode in ("L", "P", "RGBA", "1"):
        assert model(Image.new(mode, (9, 7))).confidence.shape == (7, 9)
    swapped = qd4v.load(seg_run, bands=[3, 2, 1])(np.asarray(model(path).image)[..., ::-1])
    assert np.array_equal(swapped.mask, model(path).mask)


def test_a_detector_gives_predicts_objects(shapes_run, darts, tmp_path):
    model, paths = qd4v.load(shapes_run), sorted((darts / "images/test").iterdir())
    entries = json.loads(qd4v.predict(shapes_run, paths[0].parent, out=tmp_path)[0].read_text())
    for path, result in zip(paths, from_threads(model, paths), strict=True):
        own = [x for x in entries if x["file_name"] == path.name]
        assert [model.classes[x] for x in result.labels] == [x["category"] for x in own]
        np.testing.assert_allclose(result.boxes[:, :2], [x["bbox"][:2] for x in own], atol=0.05)
        points = np.reshape([x["keypoints"] for x in own], (-1, len(model.keypoint_names), 3))
        np.testing.assert_allclose(result.keypoints, points, atol=0.05)
        masks = [coco_masks.decode(x["segmentation"]) for x in own]
        assert (result.masks == masks).mean() > 0.999
    assert result.plot() != result.image
    sure = qd4v.load(shapes_run, min_score=float(result.scores[1]) - 1e-4)(path)
    assert len(sure.boxes) == len(sure.masks) == 2
    none = qd4v.load(shapes_run, min_score=1)(path)
    assert (none.boxes.shape, none.masks.shape, none.plot()) == ((0, 4), (0, 64, 96), none.image)


def test_a_classifier_gives_predicts_rows(readout_run, tmp_path):
    model, images = qd4v.load(readout_run), readout_run.parent / "data/test"
    with qd4v.predict(readout_run, images, out=tmp_path)[0].open() as file:
        rows = list(csv.DictReader(file))
    results = from_threads(model, [images / row["file_name"].lstrip("'") for row in rows])
    for row, result in zip(rows, results, strict=True):
        assert model.classes[result.label] == row["prediction"].lstrip("'")
        assert result.probabilities.max() == pytest.approx(float(row["probability"]), abs=0.01)
    assert len({result.label for result in results}) == 3
    assert result.plot() != result.image


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((8, 8, 3)), "dtype is float64"),
        (np.zeros((3, 8, 8), np.uint8), "channels come last"),
        (np.zeros((8, 8), float), "not uint8"),
        (np.zeros((8, 8, 4), np.uint8), "For RGBA"),
        (np.zeros((2, 8, 8, 3), np.uint8), "For a batch"),
        (np.zeros((0, 8, 3), np.uint8), "the crop"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (torch.zeros(8, 8, 3), "not uint8"),
        (b"bytes", "given a bytes"),
        ([None], "given a NoneType"),
        ("nowhere.jpg", "nowhere.jpg: cannot be read"),
    ],
)
def test_a_wrong_image_is_named(seg_run, image, cause):
    with pytest.raises(qd4v.InputError, match=cause):
        qd4v.load(seg_run)(image)


@pytest.mark.lengthy
def test_it_prints_nothing_and_leaves_the_process_alone(seg_run, shapes_run, readout_run, tmp_path):
    command = [sys.executable, "-c", QUIET, seg_run, shapes_run, readout_run]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("name", ["seg_run", "det_run", "readout_run"])
def test_what_another_thread_does_meanwhile_is_not_undone(request, name, monkeypatch):
    run, drawn = request.getfixturevalue(name), []
    monkeypatch.setenv("OF_ANOTHER_THREAD", "")
    del os.environ["OF_ANOTHER_THREAD"]

    def draw():
        return random.random(), torch.rand(1).item()

    def work():
        drawn.append(draw())
        os.environ["OF_ANOTHER_THREAD"] = "set"

    def while_building(*_):
        if not drawn:
            with ThreadPoolExecutor(1) as other:
                other.submit(work).result()

    random.seed(0)
    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(while_building):
        qd4v.load(run)
    drawn.append(draw())
    random.seed(0)
    torch.manual_seed(0)
    assert drawn == [draw(), draw()]
    assert os.environ["OF_ANOTHER_THREAD"] == "set"


@pytest.mark.parametrize("run", ["seg_run", "det_run", "readout_run"])
def test_a_result_shows_itself_in_a_notebook_at_a_bounded_size(run, request):
    model = qd4v.load(request.getfixturevalue(run))
    result = model(draw_scene((100, 75), 0)[0])
    shown = Image.open(io.BytesIO(result._repr_jpeg_()))
    assert np.abs(np.asarray(shown, int) - result.plot()).mean() < 12
    assert Image.open(io.BytesIO(model(Image.new("RGB", (2048, 64)))._repr_jpeg_())).size == (
        1024,
        32,
    )
    assert repr(result).startswith(f"<{type(result).__name__} of a 100x75 image: ")
    assert any(name in repr(result) for name in model.classes)
    assert type(result).__name__ in repr(model)
    assert model.classes[0] in repr(model)
    assert max(len(repr(model)), len(repr(result))) < 200
