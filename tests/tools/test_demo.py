import json
from functools import partial
from pathlib import Path

import pytest
from samples import tiny_defaults

from qd4v_tools import demo
from qd4v_tools.cli import main

pytestmark = pytest.mark.lengthy


def test_the_demo_fits_a_segmenter_and_says_where_its_report_is(
    backbone, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(demo._RECIPE, "steps", 5)
    monkeypatch.setattr(demo, "_SCENES", {"train": 16, "val": 4, "test": 4})
    monkeypatch.setattr(demo, "_SIZE", (128, 96))
    assert main(["demo", "--backbone", str(backbone), "--work-dir", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith(f"Report: {tmp_path / 'segmenter' / 'report.html'}\n")
    metrics = json.loads((tmp_path / "segmenter" / "metrics.json").read_text())
    assert len(metrics["members"]) == 3
    assert metrics["fused"] > 45


def test_the_demo_shows_the_fast_segmenter(tmp_path, monkeypatch):
    paths = tiny_defaults(tmp_path, monkeypatch)
    monkeypatch.setattr(demo, "_FEW_SCENES", {"train": 4, "val": 2, "test": 2})
    monkeypatch.setattr(demo, "_SIZE", (48, 32))
    quick = {"train_cfg.steps": 4, "train_cfg.max_locations": 2000}
    monkeypatch.setattr(demo, "train_seg", partial(demo.train_seg, cfg_options=quick))
    metrics = demo.demo(work_dir=tmp_path / "demo")
    assert metrics["fit"]["method"] == "detail"
    assert metrics["sources"][0].endswith("(decoder)")
    assert Path(paths[0]).stem in metrics["backbone"]
    assert not (tmp_path / "demo/ensemble").exists()


def test_with_no_network_the_demo_says_what_it_needs(tmp_path, monkeypatch, refused):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    message = refused("demo", "--work-dir", tmp_path / "demo")
    assert all(x in message for x in (demo.DINOV2, "135 MB", "Connect to the network"))
    assert not (tmp_path / "demo").exists()


def test_the_demo_does_not_write_over_a_users_folder(backbone, tmp_path, refused):
    (tmp_path / "scenes").mkdir()
    assert "other than a demo" in refused("demo", "--backbone", backbone, "--work-dir", tmp_path)


@pytest.mark.slow
def test_the_detection_demo_trains_a_detector(backbone, tmp_path, monkeypatch):
    monkeypatch.setitem(demo._SCHEDULE, "SOLVER.MAX_ITER", 3)
    monkeypatch.setitem(demo._RECIPE, "steps", 1)
    monkeypatch.setattr(demo, "_SCENES", {"train": 8, "val": 4, "test": 4})
    metrics = demo.demo(task="detection", backbone=backbone, work_dir=tmp_path, device="cpu")
    assert (metrics["classes"], len(metrics["members"])) == (["ball", "house", "tree"], 3)
    assert (tmp_path / "detector" / "report.html").is_file()


def test_a_second_demo_replaces_only_the_first(backbone, tmp_path, refused, monkeypatch):
    monkeypatch.setitem(demo._RECIPE, "steps", 1)
    monkeypatch.setattr(demo, "_SCENES", {"train": 8, "val": 2, "test": 2})
    monkeypatch.setattr(demo, "train_seg", lambda **_: {})  # what the first test covers
    words = ["demo", "--backbone", str(backbone), "--work-dir", str(tmp_path)]
    assert [main(words), main(words)] == [0, 0]
    for name in ("ensemble/config.yaml", "scenes/classes.txt"):
        (tmp_path / name).write_text("mine")
        assert name.split("/")[0] in refused(*words)
        assert (tmp_path / name).read_text() == "mine"
