"""Whole commands on the stand-in for a GPU, which refuses any tensor that is left on the CPU."""

import json

import pytest
from samples import QUICK_DETECTOR, QUICK_SHAPES, slow, tiny_defaults
from stand_in import StandIn

from qd4v_tools.distill import distill
from qd4v_tools.evaluate import evaluate
from qd4v_tools.few_shot import few_shot
from qd4v_tools.linear_eval import linear_eval
from qd4v_tools.predict import predict
from qd4v_tools.pretrain import pretrain
from qd4v_tools.prune import prune
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg

pytestmark = pytest.mark.lengthy


@pytest.fixture
def flags(tmp_path):
    return {"device": "meta", "work_dir": tmp_path / "run"}


def test_pretraining_and_its_report(labelled, backbone, flags):
    options = {"steps": 2, "batch_size": 4, "size": 32, "report_images": 4, "workers": 0}
    with StandIn():
        pretrain(data=labelled, backbone=backbone, cfg_options=options, **flags)
    assert (flags["work_dir"] / "report.html").is_file()


@pytest.mark.slow
def test_a_detector_trains_and_predicts(voc, backbone, flags, tmp_path):
    options = {**QUICK_DETECTOR, "DATALOADER.NUM_WORKERS": 0}
    with StandIn():
        found = train_det(
            "boxes_qd.yaml", data=voc, backbone=backbone, cfg_options=options, **flags
        )
        predict(flags["work_dir"], voc / "JPEGImages", out=tmp_path / "out", device="meta")
    assert len(found["members"]) == 2
    assert any((tmp_path / "out").iterdir())


def test_the_default_detector_with_masks_and_keypoints(darts, flags, tmp_path, monkeypatch):
    tiny_defaults(tmp_path, monkeypatch)
    options = {**QUICK_SHAPES, "DATALOADER.NUM_WORKERS": 0, "SOLVER.MAX_ITER": 2}
    with StandIn():
        found = train_det(data=darts, preset="fast", cfg_options=options, **flags)
        predict(flags["work_dir"], darts / "images/val", out=tmp_path / "o", device="meta", tile=64)
    assert {"mask_AP", "keypoint_AP"} < set(found)


@pytest.mark.parametrize("method", ["probe", slow("lp_ft")])
def test_a_linear_readout(labelled, backbone, flags, method):
    options = {"epochs": 1, "lrs": [1e-3]}
    with StandIn():
        found = linear_eval(
            data=labelled, backbone=backbone, method=method, cfg_options=options, **flags
        )
    assert len(found["members"]) == 2


def test_episodes(labelled, backbone, flags):
    options = {"ways": 2, "shots": 1, "queries": 2, "episodes": 4}
    with StandIn():
        found = few_shot(data=labelled / "train", backbone=backbone, cfg_options=options, **flags)
    assert len(found["members"]) == 2


def test_a_segmenter_is_solved_and_scored_as_on_the_cpu(scenes, backbone, seg_run, flags):
    with StandIn():
        found = train_seg("folder_qd.py", data=scenes, backbone=backbone, **flags)
    expected = json.loads((seg_run / "metrics.json").read_text())
    assert found["fused"] == pytest.approx(expected["fused"], abs=5)


def test_a_segmenter_is_pruned_distilled_and_scored_with_tta(own_run, tmp_path):
    with StandIn():
        pruned = prune(own_run, keep=2, work_dir=tmp_path / "pruned", device="meta")
        distilled = distill(own_run, steps=2, work_dir=tmp_path / "distilled", device="meta")
        assert evaluate(tmp_path / "distilled", tta=True, device="meta")["tta"]
    assert (len(pruned["branches"]), len(distilled["branches"])) == (2, 1)


def test_a_small_student_trains_and_predicts(seg_run, backbone, scenes, flags, tmp_path):
    with StandIn():
        distill(seg_run, backbone=backbone, steps=1, **flags)
        for out, tile in (("whole", None), ("tiled", 384)):
            images = scenes / "images/val"
            found = predict(flags["work_dir"], images, out=tmp_path / out, device="meta", tile=tile)
            assert len(found) == 5


def test_a_decoder_is_trained_and_scored(scenes, flags, tmp_path, monkeypatch):
    tiny_defaults(tmp_path, monkeypatch)
    options = {"train_cfg.steps": 2, "train_cfg.decoder_steps": 2, "train_cfg.max_crops": 50}
    with StandIn():
        found = train_seg(data=scenes, preset="fast", cfg_options=options, **flags)
    assert found["sources"][0].endswith("(decoder)")


def test_the_unlike_members_are_trained_and_scored(scenes, flags, tmp_path, monkeypatch):
    vit, convnext, _ = tiny_defaults(tmp_path, monkeypatch)
    options = {"train_cfg.steps": 4, "train_cfg.max_locations": 2000, "train_cfg.views": 0}
    with StandIn():
        found = train_seg(data=scenes, backbone=[vit, convnext], cfg_options=options, **flags)
    assert len(found["members"]) == 1
