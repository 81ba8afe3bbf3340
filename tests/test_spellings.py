"""A thing has one name. The other that it once had gets the usual message, which suggests it."""

import inspect
import json

import pytest
import yaml
from samples import QUICK_DETECTOR

import qd4v
from qd4v_tools.cli import main

OLD_KEYS = {"pictures", "outputs", "rate", "rates", "share"}


def keys_in(content):
    if isinstance(content, dict):
        return set(content) | keys_in(list(content.values()))
    return set().union(*map(keys_in, content)) if isinstance(content, list) else set()


@pytest.mark.parametrize(
    ("words", "old", "name"),
    [
        ("invariance --data d --backbone b --work-dir w", "--pictures", "--images"),
        ("distill run --work-dir w", "--rate", "--lr"),
        ("few-shot --data d --backbone b --work-dir w", "--share", "--fraction"),
    ],
)
def test_an_old_flag_gets_the_real_one_as_its_suggestion(words, old, name, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*words.split(), old, "4"])
    assert stop.value.code == 2
    assert f"Did you mean '{name}'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        ("pretrain", "rate=0.1", "lr"),
        ("pretrain", "check_pictures=False", "check_images"),
        ("pretrain", "report_pictures=8", "report_images"),
        ("pretrain", "targets=[{flip:blind}]", "invariant"),
        ("train-seg", "model.backbone.outputs=members", "branches"),
        ("train-seg", "train_cfg.max_cells=300", "max_locations"),
        ("train-seg", "dataset.picture_suffix=_rgb", "image_suffix"),
        ("train-seg", "test_dataloader.dataset.pipeline.0.type=QDLoadPicture", "QDLoadImage"),
        ("train-det", "QD4V.OUTPUTS=members", "BRANCHES"),
        ("linear-eval", "rates=[0.1]", "lrs"),
        ("few-shot", "share=0.5", "fraction"),
    ],
)
def test_an_old_setting_gets_the_real_one_as_its_suggestion(
    command, option, name, scenes, backbone, tmp_path, refused
):
    flags = ["--data", scenes, "--backbone", backbone, "--work-dir", tmp_path / "run"]
    suggestion = refused(command, *flags, "--cfg-options", option).partition("Did you mean")[2]
    assert f"{name}'?" in suggestion
    assert not (tmp_path / "run").exists()


def test_so_does_one_in_a_users_config(tmp_path, refused):
    (tmp_path / "config.yaml").write_text("base: published.yaml\nrate: 0.125\n")
    message = refused("pretrain", tmp_path / "config.yaml", "--work-dir", tmp_path / "run")
    assert "config.yaml: unknown setting 'rate'. Did you mean 'lr'?" in message


@pytest.mark.parametrize(
    ("function", "old", "name"),
    [
        ("predict", "pictures", "images"),
        ("invariance", "pictures", "images"),
        ("distill", "rate", "lr"),
        ("few_shot", "share", "fraction"),
        ("StackedClassifier", "held_out_share", "held_out_fraction"),
        ("StackedRegressor", "held_out_share", "held_out_fraction"),
        ("error_bound", "train_share", "train_fraction"),
    ],
)
def test_a_function_has_only_the_real_keyword(function, old, name):
    keywords = inspect.signature(getattr(qd4v, function)).parameters
    assert name in keywords and old not in keywords


@pytest.mark.parametrize("run", ["seg_run", "det_run", "readout_run"])
def test_results_have_only_the_real_keys(run, request):
    folder = request.getfixturevalue(run)
    results = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    assert {"images", "branches"} <= set(results["metrics.json"])
    assert not keys_in(results) & OLD_KEYS


def test_so_do_the_files_of_invariance(labelled, backbone, tmp_path):
    metrics = qd4v.invariance(data=labelled, backbone=backbone, work_dir=tmp_path, images=4)
    measured = json.loads((tmp_path / "invariance.json").read_text())
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert measured["images"] == metrics["invariance"]["images"] == config["images"] == 4
    assert not keys_in([metrics, measured, config]) & OLD_KEYS


def test_branches_choose_the_members(scenes, voc, backbone, tmp_path):
    options = {"model.backbone.branches": 1}
    run = tmp_path / "seg"
    found = qd4v.train_seg(
        "folder_qd.py", data=scenes, backbone=backbone, work_dir=run, cfg_options=options
    )
    assert found["branches"] == qd4v.evaluate(run)["branches"] == ["member 1"]
    options = {**QUICK_DETECTOR, "QD4V.BRANCHES": "member1"}
    found = qd4v.train_det(
        data=voc, backbone=backbone, work_dir=tmp_path / "det", cfg_options=options
    )
    assert found["branches"] == ["member 1"]
