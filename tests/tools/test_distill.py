import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from samples import DEVICES, assert_same_state
from seg_samples import metrics_of, state_of

from qd4v_core.storage.checkpoints import last_checkpoint
from qd4v_dense.pixels.student import crops, distilling, small
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_dense.pixels.tiles import Windows
from qd4v_tools.distill import distill
from qd4v_tools.evaluate import evaluate
from qd4v_tools.prune import prune
from qd4v_tools.scenes import write_scenes
from qd4v_tools.train_seg import train_seg

pytestmark = pytest.mark.lengthy


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, scenes, backbone):
    """Its outputs differ, by their dilations."""
    run = tmp_path_factory.mktemp("teacher") / "run"
    options = {"model.backbone.dilations": [0.5, 3], "model.fusion.method": "equal"}
    train_seg("folder_qd.py", data=scenes, backbone=backbone, work_dir=run, cfg_options=options)
    return run


@pytest.mark.parametrize("device", DEVICES)
def test_the_student_comes_nearer_to_the_fusion_on_images_that_it_never_saw(
    teacher, scenes, tmp_path, device
):
    metrics = distill(teacher, work_dir=tmp_path / "student", steps=60, lr=0.001, device=device)
    assert (metrics["weights"], metrics["baseline"]) == ([1], None)
    assert metrics["fit"]["distilled"]["images"] == 16 + 5
    assert evaluate(tmp_path / "student", device=device) == metrics

    def probabilities(run, branch=None):
        predictor = Predictor(load_segmenter(run))
        model, paths = predictor.model, sorted((scenes / "images" / "test").iterdir())
        inputs = model.normalise(torch.stack([predictor.view(Image.open(x)).pixels for x in paths]))
        with torch.no_grad():
            logits = model.fused(inputs) if branch is None else dict(model.logits(inputs))[branch]
        return logits.softmax(dim=1)

    wanted = probabilities(teacher)
    start = metrics_of(teacher)["branches"].index(metrics["branches"][0])
    before, after = probabilities(teacher, start), probabilities(tmp_path / "student")
    assert (after - wanted).square().mean() < 0.9 * (before - wanted).square().mean()
    trunks = (
        {k: x for k, x in state_of(run).items() if "trunk" in k}
        for run in (teacher, tmp_path / "student")
    )
    assert_same_state(*trunks)


def test_more_images_are_used_but_never_the_reported_ones(teacher, scenes, tmp_path):
    write_scenes(tmp_path / "more", {"train": 3}, (70, 50))
    shutil.copytree(scenes / "images" / "test", tmp_path / "more" / "images" / "train" / "copies")
    metrics = distill(teacher, work_dir=tmp_path / "run", unlabelled=tmp_path / "more", steps=1)
    assert metrics["fit"]["distilled"]["images"] == 16 + 5 + 3


def test_mistakes_are_named(teacher, tmp_path, refused):
    command = ["distill", teacher, "--work-dir", tmp_path / "run"]
    assert "--steps" in refused(*command, "--steps", 0)
    assert "holds no images" in refused(*command, "--unlabelled", tmp_path)
    assert "is an input" in refused("distill", teacher, "--work-dir", teacher, "--overwrite")
    assert "Lower --lr" in refused(*command, "--lr", 1e30)
    prune(teacher, keep=1, work_dir=tmp_path / "one")
    assert "nothing to teach" in refused("distill", tmp_path / "one", "--work-dir", tmp_path / "x")


def test_resuming_a_finished_student_changes_nothing(teacher, tmp_path):
    distill(teacher, work_dir=tmp_path, steps=2, device="cpu")
    before = state_of(tmp_path)
    distill(teacher, work_dir=tmp_path, steps=2, device="cpu", resume=True)
    assert_same_state(state_of(tmp_path), before)


def test_a_stopped_small_student_goes_on_exactly(teacher, backbone, tmp_path, monkeypatch):
    write_scenes(tmp_path / "more", {"train": 3}, (70, 50))
    flags = {"backbone": backbone, "steps": 5, "unlabelled": tmp_path / "more", "device": "cpu"}
    monkeypatch.setattr(crops, "SIDE", 64)
    taught = distill(teacher, work_dir=tmp_path / "whole", **flags)["fit"]["distilled"]
    assert (taught["images"], taught["labelled"]) == (16 + 5 + 3, 16 + 5)

    stop_after_two_steps(teacher, tmp_path / "run", flags, monkeypatch)
    distill(teacher, work_dir=tmp_path / "run", resume=True, **flags)
    assert "Resuming after step 2" in (tmp_path / "run/log.txt").read_text()
    assert_same_state(state_of(tmp_path / "run"), state_of(tmp_path / "whole"))


def stop_after_two_steps(teacher, run, flags, monkeypatch):
    def stop(loss, step):
        if step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distilling, "_SAVE_SECONDS", 0)
        patch.setattr(distilling, "require_finite", stop)
        distill(teacher, work_dir=run, **flags)


def test_a_student_that_began_with_a_pyramid_head_goes_on_with_it(
    teacher, backbone, tmp_path, monkeypatch
):
    flags = {"backbone": backbone, "steps": 5, "device": "cpu"}
    monkeypatch.setattr(crops, "SIDE", 64)
    with monkeypatch.context() as patch:
        patch.setattr(distilling, "_DECODER", "QDPyramidHead")
        stop_after_two_steps(teacher, tmp_path, flags, monkeypatch)
    stored = torch.load(path := last_checkpoint(tmp_path))
    assert stored.keys() == {"state_dict", "optimizer", "step", "qd4v"}
    del stored["qd4v"]["identity"]["the decoder"]  # which 0.1.0 did not store
    torch.save(stored, path)
    metrics = distill(teacher, work_dir=tmp_path, resume=True, **flags)
    assert "Resuming after step 2" in (tmp_path / "log.txt").read_text()
    assert load_segmenter(tmp_path).cfg["model"]["decode_head"]["type"] == "QDPyramidHead"
    assert distill(teacher, work_dir=tmp_path, resume=True, **flags)["scores"] == metrics["scores"]


def test_a_teacher_that_reads_in_windows_gives_features_of_the_whole_image(teacher, tmp_path):
    image = min(Path(load_segmenter(teacher).cfg["dataset"]["root"], "images/train").iterdir())
    found = []
    for windows in (None, Windows((32, 32), (32, 32))):
        (own := load_segmenter(teacher)).model.windows = windows
        small.targets_of(own, {image: None}, tmp_path, flip=False)
        found.append((tmp_path / "0-features").read_bytes())
    assert found[0] == found[1]


WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["mmseg", "mmengine", "mmcv", "detectron2"]))
import numpy as np
import qd4v

teacher, backbone, image = sys.argv[1:]
for run, start in (("member", None), ("small", backbone)):
    qd4v.distill(teacher, work_dir=run, backbone=start, steps=2, device="cpu")
    qd4v.export(run, out=f"{run}.onnx")
    masks = [qd4v.load(model)(image).mask for model in (run, f"{run}.onnx")]
    assert np.mean(masks[0] == masks[1]) > 0.99
"""


def test_both_students_train_load_predict_and_export_without_mmsegmentation(
    teacher, scenes, backbone, tmp_path, monkeypatch
):
    monkeypatch.setenv("QD4V_PRECISION", "float32")  # as an exported model's is
    image = min((scenes / "images" / "test").iterdir())
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, teacher, backbone, image]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_teacher_with_stock_heads_teaches_both_students(scenes, backbone, tmp_path):
    head = {"_delete_": True, "type": "FCNHead", "channels": 8, "norm_cfg": {"type": "BN"}}
    options = {"model.decode_head": head, "train_cfg.max_iters": 2}
    run = tmp_path / "teacher"
    train_seg("folder_qd_sgd.py", data=scenes, backbone=backbone, work_dir=run, cfg_options=options)
    for name, start, kind in (("member", None, "FCNHead"), ("small", backbone, "QDConvHead")):
        metrics = distill(run, work_dir=tmp_path / name, backbone=start, steps=2)
        assert load_segmenter(tmp_path / name).cfg["model"]["decode_head"]["type"] == kind
        assert evaluate(tmp_path / name)["scores"] == metrics["scores"]
