import json

import numpy as np
import onnxruntime
import pytest
from samples import tiny_ensemble
from seg_samples import SCENES, SMALL_CROPS

from qd4v_dense.seg.commands.prediction import Predictor
from qd4v_dense.seg.store import load_segmenter, save_segmenter
from qd4v_pretrain.models.loading import save_ensemble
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
            image.save(folder / "a.png")
            assert (mask == predictor(folder / "a.png")).mean() >= share, size
            seen |= set(np.unique(mask))
    assert len(seen) > 1


def with_step(run, step):
    segmenter = load_segmenter(run)
    segmenter.cfg.test_dataloader.dataset.pipeline[1] = step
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
    # Pillow and OpenCV round to bytes in their own ways, and a random network is sensitive.
    assert_agrees(with_step(own_run, step), tmp_path, [(90, 70), (431, 300), (700, 120)], 0.99)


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


def test_mistakes_are_named_and_no_file_is_lost(own_run, tmp_path, refused):
    out = tmp_path / "mine.onnx"
    out.write_text("mine")
    assert "ends with .onnx" in refused("export", own_run, "--out", own_run / "model.safetensors")
    assert "--overwrite" in refused("export", own_run, "--out", out)
    with_step(own_run, {"type": "CLAHE"})
    assert "cannot be exported" in refused("export", own_run, "--out", out, "--overwrite")
    assert out.read_text() == "mine"
