"""``--images`` and ``--masks`` are stored with a run, and hold in the commands that follow it."""

import shutil

import numpy as np
import pytest
import yaml
from forms import put
from pasting import flags_in
from PIL import Image
from readout_samples import write_colours
from samples import QUICK_DETECTOR, QUICK_SEGMENTER, write_image
from seg_samples import metrics_of

import qd4v
from qd4v_tools.cli import main
from qd4v_tools.scenes import CLASSES

pytestmark = pytest.mark.lengthy


def run(*words):
    assert main([str(word) for word in words]) == 0


def add_fields_of_view(root):
    for path in list(root.glob("masks/*/*")):
        view = np.pad(np.full((71, 96), 255, np.uint8), 2)
        put(root / "view" / path.parent.name / path.name, view)


@pytest.mark.slow
def test_a_segmenter_keeps_the_flags_that_a_refusal_printed(
    own_scenes, scenes, seg_run, backbone, tmp_path, refused
):
    add_fields_of_view(own_scenes)
    (own_scenes / "masks").rename(own_scenes / "by hand")
    folder = tmp_path / "run"
    command = ["train-seg", "folder_qd.py", "--data", own_scenes]
    command += ["--backbone", backbone, "--work-dir", folder]
    flags = next(x for x in flags_in(refused(*command)) if "by hand" in x[1])
    run(*command, *flags, "--device", "cpu")
    metrics = metrics_of(folder)
    assert (metrics["classes"], metrics["fused"]) == (list(CLASSES), metrics_of(seg_run)["fused"])

    assert qd4v.evaluate(folder, device="cpu")["fused"] == metrics["fused"]
    assert qd4v.evaluate(folder, data=scenes, device="cpu")["fused"] == metrics["fused"]
    assert qd4v.prune(folder, keep=1, work_dir=tmp_path / "one")["classes"] == list(CLASSES)
    assert qd4v.distill(folder, work_dir=tmp_path / "student", steps=2)["images"]["report"] == 5
    assert len(qd4v.audit(data=own_scenes, work_dir=folder, backbone=backbone, folds=2)) == 26
    run("export", tmp_path / "one", "--out", tmp_path / "onnx" / "model.onnx", "--int8")

    plain = shutil.copytree(seg_run, tmp_path / "plain")
    command = ["evaluate", plain, "--data", own_scenes, "--device", "cpu"]
    run(*command, *next(x for x in flags_in(refused(*command)) if "by hand" in x[1]))


def test_objects_are_learnt_against_the_background(own_scenes, backbone, tmp_path):
    (own_scenes / "classes.txt").unlink()
    for index, path in enumerate(sorted(own_scenes.glob("masks/*/*"))):
        mask = np.asarray(Image.open(path)).astype(np.uint16)
        put(path, np.where(mask > 0, mask + 300 * index, 0).astype(np.uint16))
    folder = tmp_path / "run"
    options = {**QUICK_SEGMENTER, "dataset.numbers": "objects"}
    metrics = qd4v.train_seg(
        data=own_scenes, backbone=backbone, work_dir=folder, cfg_options=options
    )
    assert metrics["classes"] == ["background", "foreground"]
    assert qd4v.evaluate(folder)["fused"] == metrics["fused"]


def test_a_detector_keeps_its_pattern(own_voc, backbone, tmp_path):
    for path in own_voc.glob("JPEGImages/*.jpg"):
        write_image(path.with_suffix(".png"))
    folder, flags = tmp_path / "run", {"backbone": backbone, "cfg_options": QUICK_DETECTOR}
    metrics = qd4v.train_det(data=own_voc, images="**/*.jpg", work_dir=folder, **flags)
    assert metrics["images"]["report"] == 4
    assert qd4v.evaluate(folder)["images"] == metrics["images"]


def test_a_readout_keeps_its_pattern(backbone, tmp_path):
    data, folder = tmp_path / "data", tmp_path / "run"
    shutil.copytree(plain := write_colours(data / "rgb"), data / "heat")
    metrics = qd4v.linear_eval(data=data, images="rgb", backbone=backbone, work_dir=folder)
    assert metrics["classes"] == sorted(x.name for x in (plain / "train").iterdir())
    for other in (None, plain):
        assert qd4v.evaluate(folder, data=other)["fused"] == metrics["fused"]


def test_pretraining_takes_only_the_named_images(own_scenes, backbone, tmp_path, caplog):
    for index in range(5):
        write_image(own_scenes / "logos" / f"logo{index}.png", seed=index)
    options = {"steps": 1, "batch_size": 4, "size": 32, "members": 2, "report_images": 4}
    folder = tmp_path / "run"
    qd4v.pretrain(
        data=own_scenes, images="images", backbone=backbone, work_dir=folder, cfg_options=options
    )
    assert "16 for train" in caplog.text
    assert yaml.safe_load((folder / "config.yaml").read_text())["images"] == "images"
