import json

import numpy as np
import onnxruntime
import pytest
from box_samples import load_detector, save_changed
from PIL import Image
from readout_samples import write_colours, write_dots
from samples import slow, tiny_defaults, tiny_ensemble
from seg_samples import SCENES, SMALL_CROPS, save_segmenter

import qd4v
from qd4v_core.models.loading import save_ensemble
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.export import export
from qd4v_tools.scenes import CLASSES, draw_scene
from qd4v_tools.train_seg import train_seg


def assert_agrees(run, folder, sizes, share=0.999):
    session = onnxruntime.InferenceSession(str(export(run, out=folder / "model.onnx")))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    segmenter = load_segmenter(run)
    segmenter.model.backbone.amp = False
    predictor, seen = Predictor(segmenter), set()
    for size in sizes:
        images = [draw_scene(size, seed)[0] for seed in range(2)]
        masks, probabilities = session.run(None, {"picture": np.stack(images)})
        assert probabilities.shape == (2, len(CLASSES), *size[::-1])
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
        for image, mask in zip(images, masks, strict=True):
            assert (mask == predictor([image])[0].mask).mean() >= share, size
            seen |= set(np.unique(mask))
    assert len(seen) > 1


def with_step(run, step):
    segmenter = load_segmenter(run)
    segmenter.cfg["test_dataloader"]["dataset"]["pipeline"][1] = step
    save_segmenter(segmenter, run)
    return run


def test_the_masks_are_torchs_at_any_size(seg_run, tmp_path):
    assert_agrees(seg_run, tmp_path, [(100, 75), (33, 211), (9, 7)])


@pytest.mark.parametrize(
    "step",
    [
        {"type": "QDLimitSize", "max_side": 100},
        {"type": "Resize", "scale": (200, 80), "keep_ratio": True},
        {"type": "Resize", "scale": (96, 64)},
    ],
)
def test_the_pipelines_resizing_is_inside(own_run, tmp_path, step):
    # OpenCV rounds to bytes in its own way, and a random network is sensitive.
    share = 0.999 if step["type"] == "QDLimitSize" else 0.99
    assert_agrees(with_step(own_run, step), tmp_path, [(90, 70), (431, 300), (700, 120)], share)


@pytest.mark.slow
def test_a_convnext_with_a_joint_head_is_exported(scenes, tmp_path):
    save_ensemble(tiny_ensemble(2, "test_convnext"), tmp_path / "e.safetensors")
    options = {**SCENES, "model.fusion.method": "averaged_features"}
    flags = {"data": scenes, "backbone": tmp_path / "e.safetensors", "work_dir": tmp_path / "run"}
    train_seg("camvid_qd.py", cfg_options=options, **flags)
    assert_agrees(tmp_path / "run", tmp_path, [(100, 75), (47, 130), (3, 2)])


@pytest.mark.slow
def test_a_stock_head_with_pyramid_pooling_is_exported(scenes, backbone, tmp_path):
    head = {"_delete_": True, "type": "UPerHead", "channels": 16, "in_index": [0, 1, 2, 3]}
    options = {**SMALL_CROPS, "train_cfg.max_iters": 30}
    options["model.decode_head"] = {**head, "norm_cfg": {"type": "SyncBN"}}
    flags = {"data": scenes, "backbone": backbone, "work_dir": tmp_path / "run"}
    train_seg("folder_qd_sgd.py", cfg_options=options, **flags)
    assert_agrees(tmp_path / "run", tmp_path, [(100, 75), (47, 130)])


def opened(run, folder, **flags):
    session = onnxruntime.InferenceSession(str(export(run, out=folder / "model.onnx", **flags)))
    names = [x.name for x in session.get_outputs()]

    def call(image):
        return dict(
            zip(names, session.run(None, {"picture": np.asarray(image)[None]}), strict=True)
        )

    return call, {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.parametrize(("run", "data"), [("shapes_run", "darts"), ("det_run", "voc")])
def test_a_detectors_objects_are_torchs_at_any_size(run, data, request, tmp_path):
    run, path = request.getfixturevalue(run), min(request.getfixturevalue(data).rglob("*.*g"))
    (call, metadata), model = opened(run, tmp_path), qd4v.load(run, "cpu")
    assert (metadata["classes"], metadata["threshold"]) == (model.classes, model.threshold)
    for size in ((96, 64), (50, 90), (201, 133)):  # the darts' last is in tiles
        image = Image.open(path).resize(size)
        found, wanted = call(image), model(image)
        assert ("masks" in found) == ("keypoints" in found) == (data == "darts")
        # Boxes with nearly one score may change places, and the last few may be others.
        errors = np.abs(found["boxes"] - wanted.boxes[:, None]).max(axis=2)
        errors += found["labels"] != wanted.labels[:, None]
        same = errors.min(axis=1) < 0.3
        assert same.mean() > 0.85
        for name, tolerance in (
            ("scores", 5e-3),
            ("masks", 1e-3),
            ("keypoints", 0.1),
        ):
            if name in found:
                ours = found[name][errors.argmin(axis=1)][same].astype(float)
                assert np.abs(ours - getattr(wanted, name)[same]).mean() <= tolerance, name


@pytest.mark.slow
def test_a_detector_that_finds_nothing_gives_empty_arrays(shapes_run, tmp_path):
    save_changed(load_detector(shapes_run), {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1.0}, tmp_path)
    shapes = [x.shape for x in opened(tmp_path, tmp_path)[0](Image.new("RGB", (50, 40))).values()]
    assert shapes == [(0, 4), (0,), (0,), (0, 40, 50), (0, 3, 3), (0, 28, 28)]


@pytest.mark.parametrize("case", ["classes", slow("views"), slow("joint"), "keypoints"])
def test_a_readouts_values_are_torchs_at_any_size(case, backbone, tmp_path, monkeypatch):
    data = (write_dots if case == "keypoints" else write_colours)(tmp_path / "data")
    options = {"views": {"views": 3}, "joint": {"fusion": "concatenated_features"}}.get(case, {})
    sources = tiny_defaults(tmp_path, monkeypatch)[:2] if case == "classes" else backbone
    options = {**options, "precision": "float32"}
    qd4v.linear_eval(data=data, backbone=sources, work_dir=tmp_path / "run", cfg_options=options)
    (call, metadata), model = opened(tmp_path / "run", tmp_path), qd4v.load(tmp_path / "run")
    assert metadata["classes"] == model.classes
    for size in ((160, 80), (41, 77)):
        ((name, found),) = call(image := draw_scene(size, 0)[0]).items()
        wanted = getattr(model(image), name)
        np.testing.assert_allclose(found[0], wanted, atol=0.01 * np.abs(wanted).max())


@pytest.mark.parametrize("run", ["readout_run", slow("shapes_run")])
def test_int8_scores_the_other_kinds_of_run_too(run, request, tmp_path):
    report = opened(request.getfixturevalue(run), tmp_path, int8=True)[1]["int8"]
    assert report["int8"]["score"] > 0.6 * report["float32"]["score"] > 5
    assert report["int8"]["megabytes"] < report["float32"]["megabytes"]


def test_mistakes_are_named_and_no_file_is_lost(own_run, tmp_path, refused):
    out = tmp_path / "mine.onnx"
    out.write_text("mine")
    assert "ends with .onnx" in refused("export", own_run, "--out", own_run / "model.safetensors")
    assert "--overwrite" in refused("export", own_run, "--out", out)
    flags = ["--out", out, "--overwrite", "--data", tmp_path / "gone"]
    assert "Add --int8" in refused("export", own_run, *flags)
    assert "gone does not exist" in refused("export", own_run, *flags, "--int8")
    with_step(own_run, {"type": "CLAHE"})
    assert "cannot be exported" in refused("export", own_run, "--out", out, "--overwrite")
    assert out.read_text() == "mine"
