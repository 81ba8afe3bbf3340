"""What earlier releases wrote opens whole, in another folder than it was written in."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from safetensors.torch import load_file

import qd4v
from qd4v_core.data.split_records import read_splits
from qd4v_core.models.loading import load_ensemble
from qd4v_core.storage import checkpoints
from qd4v_core.storage.tensor_files import FORMATS, kind_of
from qd4v_dense.data.masks.layouts import Layout
from qd4v_tools.cli import main

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"), key=lambda x: int(x.name.split(".")[0]))
CASES = [pytest.param(x, marks=[pytest.mark.lengthy] * (x in ARCHIVES[1:-1])) for x in ARCHIVES]


@pytest.fixture(params=CASES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def metrics_of(run):
    return json.loads(Path(run, "metrics.json").read_text())


def command_of(stopped):
    """As it was given, but for a setting that has been renamed."""
    words = json.loads(Path("stopped.json").read_text())[stopped]
    return [word.replace("report_pictures", "report_images") for word in words]


def test_the_newest_archive_has_every_format_at_its_current_version(tmp_path):
    shutil.unpack_archive(ARCHIVES[-1], tmp_path, filter="data")
    found = {}
    for path in tmp_path.rglob("*.safetensors"):
        header = json.loads(
            path.read_bytes()[8 : 8 + int.from_bytes(path.read_bytes()[:8], "little")]
        )
        found[kind_of(path)] = json.loads(header["__metadata__"]["qd4v"])["format"]
    assert found == FORMATS
    states = [checkpoints.read_checkpoint(path, "") for path in tmp_path.rglob("*.pth")]
    assert {state["qd4v"]["format"] for state in states} == {checkpoints.FORMAT}


def test_an_ensemble_opens_and_runs_are_compared(stored):
    assert load_ensemble("pretrain").spec.num_members == 1
    table = qd4v.compare(["solver", "detection", "probe"])
    assert all(f"{metrics_of(run)['fused']:.1f}" in table for run in ("solver", "probe"))


@pytest.mark.parametrize(
    ("run", "data"), [("solver", "masks"), ("detection", "boxes"), ("probe", "classes")]
)
def test_a_finished_run_scores_as_it_did(stored, run, data):
    assert_scores_as_it_did(run, data)


def test_finished_runs_predict_as_they_did(stored):
    def predicted(run):
        paths = qd4v.predict(run, "masks/images/test", out=f"now/{run}", device="cpu")
        assert paths
        return [(path, Path("predicted", run, path.name)) for path in paths]

    for now, then in predicted("solver"):
        assert len(np.unique(Image.open(then))) > 1
        assert np.mean(np.asarray(Image.open(now)) == np.asarray(Image.open(then))) > 0.999
    now, then = (json.loads(path.read_text())[0] for path in predicted("detection")[0])
    assert [*now["bbox"], now["score"]] == pytest.approx([*then["bbox"], then["score"]], abs=0.02)
    now, then = (np.genfromtxt(x, delimiter=",")[1:, 1:] for x in predicted("probe")[0])
    np.testing.assert_allclose(now, then, atol=1e-3, equal_nan=False)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["pretrain", "sgd", "distill", "detection", "lp-ft"])
def test_a_stopped_run_goes_on(stored, name, capsys):
    words = command_of(name)
    if name == "distill":
        words += ["--data", "masks"]
    assert main([*words, "--resume"]) == 0
    assert "Resuming after" in capsys.readouterr().out
    assert metrics_of(f"stopped-{name}")["members"]


def assert_scores_as_it_did(run, data):
    before, after = metrics_of(run), qd4v.evaluate(run, data=data, device="cpu")
    for key in ("fused", "baseline", "members", "weights"):
        assert after[key] == pytest.approx(before[key], abs=0.05)


def assert_segments_as_it_did(run):
    for now in qd4v.predict(run, "masks/images/test", out="now", device="cpu"):
        then = np.asarray(Image.open(Path("predicted", run, now.name)))
        assert len(np.unique(then)) > 1
        assert np.mean(np.asarray(Image.open(now)) == then) > 0.999


@pytest.mark.parametrize("stored", CASES[2:], ids=lambda path: path.name, indirect=True)
def test_runs_of_unlike_members_score_and_predict_as_they_did(stored):
    assert_scores_as_it_did("detail", "masks")
    assert_scores_as_it_did("unlike-probe", "classes")
    assert_segments_as_it_did("detail")


@pytest.mark.parametrize("stored", CASES[6:], ids=lambda path: path.name, indirect=True)
def test_a_run_with_a_decoder_scores_and_predicts_as_it_did(stored):
    assert any(".tiers." in x for x in load_file("decoder/model.safetensors"))
    assert_scores_as_it_did("decoder", "masks")
    assert_segments_as_it_did("decoder")


@pytest.mark.parametrize("stored", CASES[3:], ids=lambda path: path.name, indirect=True)
def test_low_rank_members_give_the_features_that_they_did(stored):
    assert any(x.endswith(".up") for x in load_file("low-rank/ensemble.safetensors"))
    then = torch.tensor(json.loads(Path("low-rank.json").read_text()))
    assert not torch.allclose(then[0], then[-1], atol=1e-3)
    now = load_ensemble("low-rank").embed(torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32))
    torch.testing.assert_close(now, then, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stored", CASES[4:], ids=lambda path: path.name, indirect=True)
def test_a_run_with_masks_and_keypoints_predicts_as_it_did_and_a_stopped_one_goes_on(stored):
    (path,) = qd4v.predict("instances", "darts/images/test", out="now", device="cpu")
    now, then = (
        json.loads(x.read_text())[0] for x in (path, "predicted/instances" / Path(path.name))
    )
    for key in ("bbox", "score", "keypoints"):
        assert now[key] == pytest.approx(then[key], abs=0.05)
    masks = [coco_masks.decode(x["segmentation"]) for x in (now, then)]
    assert np.mean(masks[0] == masks[1]) > 0.995
    assert main([*json.loads(Path("stopped.json").read_text())["instances"], "--resume"]) == 0
    assert "Resuming after iteration 4" in Path("stopped-instances/log.txt").read_text()


@pytest.mark.parametrize("stored", CASES[6:], ids=lambda path: path.name, indirect=True)
def test_a_run_with_a_refiner_gives_the_outlines_that_it_did(stored):
    assert any(".mask_decoder." in x for x in load_file("refined/model.safetensors"))
    (path,) = qd4v.predict("refined", "boxes/JPEGImages", out="now", device="cpu")
    now, then = (json.loads(x.read_text()) for x in (path, "predicted/refined" / Path(path.name)))
    assert len(now) == len(then)
    assert now[0]["bbox"] == pytest.approx(then[0]["bbox"], abs=0.05)
    masks = [np.stack([coco_masks.decode(x["segmentation"]) for x in own]) for own in (now, then)]
    assert (masks[0] & masks[1]).sum() > 0.98 * (masks[0] | masks[1]).sum()
    boxed = sum(x["bbox"][2] * x["bbox"][3] for x in then)
    assert 0.02 * boxed < masks[1].sum() < 0.9 * boxed


@pytest.mark.parametrize("stored", CASES[5:], ids=lambda path: path.name, indirect=True)
def test_a_run_that_split_by_name_is_scored_on_the_images_that_it_lists(stored):
    listed, before = read_splits(Path("carved")), metrics_of("carved")
    found = Layout("masks", splits=["train"]).read()
    assert found.splitter.record(found.parts())[:3] == listed[:3]
    after = qd4v.evaluate("carved", data="masks", device="cpu")
    assert (after["split"], after["images"]["report"]) == ("part of train", len(listed.report))
    assert after["fused"] == pytest.approx(before["fused"], abs=0.05)


@pytest.mark.parametrize("stored", CASES[:1], ids=lambda path: path.name, indirect=True)
@pytest.mark.parametrize("name", ["pretrain", "sgd", "detection", "lp-ft"])
def test_a_stopped_run_still_knows_its_images(stored, name, refused):
    for folder in ("masks/images/train", "boxes/JPEGImages", "classes/train"):
        for path in Path(folder).rglob("*.*"):
            ImageOps.invert(Image.open(path).convert("RGB")).save(path)
    assert "images" in refused(*command_of(name), "--resume").partition("cannot be resumed")[2]


@pytest.mark.lengthy
@pytest.mark.parametrize("stored", CASES[:1], ids=lambda path: path.name, indirect=True)
@pytest.mark.parametrize(
    ("command", "config", "data"),
    [
        ("pretrain", "pretrain/config.yaml", "masks"),
        ("train-seg", "solver/config.py", "masks"),
        ("train-det", "detection/config.yaml", "boxes"),
        ("linear-eval", "probe/config.yaml", "classes"),
    ],
)
def test_a_runs_config_trains_again(stored, command, config, data):
    flags = ["--data", data, "--backbone", "backbone.safetensors", "--work-dir", "again"]
    assert main([command, config, *flags]) == 0
    assert metrics_of("again")["branches"] == ["member 0", "baseline"]
