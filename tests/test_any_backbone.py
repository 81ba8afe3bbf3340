"""Every family of timm's serves every task, and its run is exported."""

import json

import numpy as np
import onnxruntime
import pytest
from families import FAMILIES, tiny_of_family
from readout_samples import write_colours
from samples import QUICK_DETECTOR, tiny_ensemble
from seg_samples import SMALL_CROPS

import qd4v
from qd4v_core.models.loading import save_ensemble
from qd4v_tools.scenes import draw_scene

pytestmark = pytest.mark.lengthy

# None is a size that export checks, and the first needs several windows along both sides.
SIZES = [(203, 150), (40, 70)]


def saved(family, folder, licence=None):
    path = folder / f"{family}.safetensors"
    save_ensemble(tiny_of_family(family, licence)[0], path)
    return path


@pytest.fixture(params=FAMILIES)
def any_backbone(request, tmp_path, monkeypatch):
    monkeypatch.setenv("QD4V_PRECISION", "float32")
    return saved(request.param, tmp_path)


def from_run_and_file(run):
    """The results of each, for each size."""
    models = qd4v.load(run), qd4v.load(qd4v.export(run, out=run.parent / "model.onnx"))
    return [[model(draw_scene(size, 1)[0]) for model in models] for size in SIZES]


def test_a_segmenter(any_backbone, scenes, tmp_path):
    options = {"train_cfg.steps": 30, "train_cfg.learning_curve": False}
    run = tmp_path / "run"
    metrics = qd4v.train_seg(data=scenes, backbone=any_backbone, work_dir=run, cfg_options=options)
    assert metrics["fused"] > 20
    any_backbone.unlink()
    for ours, exported in from_run_and_file(run):
        assert len(np.unique(ours.mask)) > 1
        np.testing.assert_allclose(exported.probabilities, ours.probabilities, atol=2e-3)


@pytest.mark.slow
def test_a_detector(any_backbone, voc, tmp_path):
    options = {**QUICK_DETECTOR, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}
    run = tmp_path / "run"
    flags = {"data": voc, "backbone": any_backbone, "work_dir": run, "cfg_options": options}
    qd4v.train_det("boxes_qd.yaml", **flags)
    any_backbone.unlink()
    for ours, exported in from_run_and_file(run):
        assert len(ours.scores) >= 3
        np.testing.assert_allclose(exported.scores[:3], ours.scores[:3], atol=1e-3)


def test_a_classifier(any_backbone, tmp_path):
    run = tmp_path / "run"
    data = write_colours(tmp_path / "data")
    metrics = qd4v.linear_eval(data=data, backbone=any_backbone, work_dir=run)
    assert metrics["fused"] > 60
    any_backbone.unlink()
    for ours, exported in from_run_and_file(run):
        np.testing.assert_allclose(exported.probabilities, ours.probabilities, atol=0.05)


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    """A pyramid, a network of one stride at another scale, and a ViT."""
    folder = tmp_path_factory.mktemp("unlike")
    save_ensemble(tiny_ensemble(0, "test_vit"), folder / "vit.safetensors")
    return [saved("Swin", folder), f"{saved('EVA', folder)}@0.5", folder / "vit.safetensors"]


def test_unlike_members_each_get_a_stock_head(unlike, scenes, tmp_path):
    head = {"_delete_": True, "type": "UPerHead", "in_index": [0, 1, 2, 3], "channels": 8}
    head["norm_cfg"] = {"type": "GN", "num_groups": 2}
    options = {**SMALL_CROPS, "model.decode_head": head, "train_cfg.max_iters": 3}
    run = tmp_path / "run"
    flags = {"data": scenes, "backbone": unlike, "work_dir": run, "cfg_options": options}
    metrics = qd4v.train_seg("folder_qd_sgd.py", **flags)
    assert len(metrics["weights"]) == 3
    assert qd4v.load(run)(draw_scene((70, 50), 0)[0]).mask.shape == (50, 70)


def test_unlike_members_join_the_default_detector_and_a_classifier(unlike, voc, tmp_path):
    flags = {"backbone": unlike, "cfg_options": QUICK_DETECTOR}
    assert len(qd4v.train_det(data=voc, work_dir=tmp_path / "boxes", **flags)["weights"]) == 3
    data = write_colours(tmp_path / "data")
    metrics = qd4v.linear_eval(data=data, backbone=unlike, work_dir=tmp_path / "classes")
    assert min(metrics["members"]) > 60


def test_invariance_is_measured_and_only_pretraining_is_refused(scenes, tmp_path, refused):
    backbone = saved("Swin", tmp_path)
    metrics = qd4v.invariance(data=scenes, backbone=backbone, work_dir=tmp_path / "measured")
    assert 0 < np.min(metrics["invariance"]["raw"]) < 1
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    assert "cannot be branched" in refused("pretrain", *flags)
    assert "frozen_stages to 4 or -1" in refused("train-seg", "folder_qd_finetune.py", *flags)
    assert not (tmp_path / "run").exists()


def test_a_whole_network_is_fine_tuned(scenes, tmp_path):
    backbone, run = saved("EfficientNet", tmp_path), tmp_path / "run"
    options = {**SMALL_CROPS, "train_cfg.max_iters": 2, "model.backbone.frozen_stages": -1}
    flags = {"data": scenes, "backbone": backbone, "work_dir": run, "cfg_options": options}
    qd4v.train_seg("folder_qd_finetune.py", **flags)
    before = tiny_of_family("EfficientNet")[1].conv_stem.weight
    after = qd4v.load(run)._predictor.model.backbone.extractor.network.model.conv_stem.weight
    assert 0 < (after - before).norm() < 0.1 * before.norm()


def test_licences_are_recorded_and_one_that_bars_commercial_use_is_named(scenes, tmp_path, caplog):
    members = [saved("NFNet", tmp_path, "cc-by-nc-4.0"), saved("Hiera", tmp_path, "apache-2.0")]
    licences = {"test_nfnet": "cc-by-nc-4.0", "sam2_hiera_tiny": "apache-2.0"}
    run = tmp_path / "run"
    metrics = qd4v.train_seg("folder_qd.py", data=scenes, backbone=members, work_dir=run)
    assert metrics["licences"] == licences
    assert (run / "report.html").read_text().count("bars commercial use") == 1

    def exported(run):
        caplog.clear()
        session = onnxruntime.InferenceSession(qd4v.export(run, out=run.with_suffix(".onnx")))
        recorded = json.loads(session.get_modelmeta().custom_metadata_map["licences"])
        assert ("bars commercial use" in caplog.text) == ("test_nfnet" in recorded)
        return recorded

    assert exported(run) == licences
    student = tmp_path / "student"
    save_ensemble(tiny_ensemble(0), tmp_path / "small.safetensors")
    qd4v.distill(run, work_dir=student, backbone=tmp_path / "small.safetensors", steps=2)
    assert exported(student).items() > licences.items()
