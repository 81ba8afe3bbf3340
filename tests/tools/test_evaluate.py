import json
import shutil

import filelock
import pytest
import torch
from seg_samples import save_segmenter

from qd4v_dense.data.boxes.records import Box, Labelled
from qd4v_dense.data.masks.data import fingerprint_masks
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.evaluate import evaluate
from qd4v_tools.train_seg import train_seg


def test_it_rewrites_the_runs_own_scores_wherever_the_data_lies(own_run, own_scenes):
    stored = json.loads((own_run / "metrics.json").read_text())
    for data in (None, own_scenes):
        (own_run / "report.html").unlink()
        assert evaluate(own_run, data=data, device="cpu") == stored
        assert (own_run / "report.html").exists()
    assert not (own_run / "evaluations").exists()


def test_fingerprints_are_those_that_the_first_release_stored(tmp_path):
    (image := tmp_path / "a.png").write_bytes(b"pixels")
    (labels := tmp_path / "a.json").write_bytes(b"labels")
    box = Box("café", (1.0, 1.0, 5.0, 4.0), outline=[[1, 1, 5, 1, 5, 4]])
    assert fingerprint_masks([Pair(image, labels)]).startswith("fcd95de677ec1ce7")
    outlined = Pair(image, labels, Labelled(image, labels, (8, 8), [box]))
    assert fingerprint_masks([outlined]).startswith("2eb4c03d2f37aa9e")


def test_other_data_is_scored_whole_and_replaces_nothing(own_run, own_scenes, tmp_path):
    before = (own_run / "metrics.json").read_text()
    (tmp_path / "other").mkdir()
    for kind in ("images", "masks"):
        (own_scenes / kind / "test").rename(tmp_path / "other" / kind)
        min((tmp_path / "other" / kind).iterdir()).unlink()
    metrics = evaluate(own_run, data=tmp_path / "other")
    assert (metrics["split"], metrics["images"]["report"]) == ("all", 4)
    assert (own_run / "metrics.json").read_text() == before
    (written,) = own_run.glob("evaluations/other-*/metrics.json")
    assert json.loads(written.read_text()) == metrics


def test_missing_data_is_named(own_run, tmp_path, refused):
    assert "nowhere does not exist" in refused("evaluate", own_run, "--data", tmp_path / "nowhere")


def test_augmented_scores_stand_beside_the_runs_own(own_run):
    stored = json.loads((own_run / "metrics.json").read_text())
    metrics = evaluate(own_run, tta=True)
    assert metrics["tta"]
    assert metrics["members"][0] != stored["members"][0]
    assert json.loads((own_run / "metrics.json").read_text()) == stored
    assert len(list(own_run.glob("evaluations/*-tta/report.html"))) == 1


def test_augmenting_with_the_plain_view_alone_gives_the_runs_own_scores(own_run):
    stored = json.loads((own_run / "metrics.json").read_text())
    segmenter = load_segmenter(own_run)
    views = segmenter.cfg["tta_pipeline"][-1]["transforms"]
    views[0] = [step for step in views[0] if step["scale_factor"] == 1]
    views[1] = [step for step in views[1] if step["prob"] == 0]
    save_segmenter(segmenter, own_run)
    metrics = evaluate(own_run, tta=True)
    for key in ("members", "baseline", "fused"):
        assert metrics[key] == pytest.approx(stored[key], abs=0.3)


def test_a_head_that_is_not_registered_is_named(own_run, refused):
    segmenter = load_segmenter(own_run)
    segmenter.cfg["model"]["decode_head"] = {"type": "MyHead", "in_channels": 1}
    save_segmenter(segmenter, own_run)
    assert "not registered: 'MyHead" in refused("evaluate", own_run)


@pytest.mark.slow
def test_other_data_need_not_have_the_runs_folder_names(scenes, own_scenes, backbone, tmp_path):
    for old, new in (("images", "left"), ("masks", "right")):
        (own_scenes / old).rename(own_scenes / new)
    options = {"dataset.images": "left/{split}", "dataset.masks": "right/{split}"}
    run = tmp_path / "run"
    metrics = train_seg(
        "folder_qd.py", data=own_scenes, backbone=backbone, work_dir=run, cfg_options=options
    )
    assert evaluate(run, data=scenes)["fused"] == metrics["fused"]


@pytest.mark.parametrize("name", ["seg_run", "det_run", "readout_run"])
def test_a_run_that_another_command_is_working_in_is_left_alone(request, name, tmp_path, refused):
    run = shutil.copytree(request.getfixturevalue(name), tmp_path / "run")
    (run / "report.html").unlink()
    with filelock.FileLock(run / ".lock"):
        assert f"Another run is working in {run}" in refused("evaluate", run)
    assert not (run / "report.html").exists()


def test_no_command_takes_a_run_while_it_is_scored(readout_run, tmp_path, refused):
    run, messages = shutil.copytree(readout_run, tmp_path / "run"), []
    command = ["linear-eval", "--data", tmp_path / "none", "--work-dir", run, "--overwrite"]

    def interfere(*_):
        if not messages:
            messages.append(refused(*command))

    with torch.nn.modules.module.register_module_forward_hook(interfere):
        evaluate(run)
    assert "Another run is working" in messages[0]
    assert "Another run" not in refused(*command)


def test_data_in_which_no_image_can_be_read_is_refused(det_run, own_voc, refused):
    for path in own_voc.rglob("*.jpg"):
        path.write_bytes(b"x")
    assert "4 of 4 cannot be used" in refused("evaluate", det_run, "--data", own_voc)
