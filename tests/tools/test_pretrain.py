import json

import pytest
import torch
from samples import contents, slow, tiny_ensemble, write_picture
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qd4v_pretrain.checkpoint import load_ensemble, save_ensemble
from qd4v_pretrain.recipe import Recipe
from qd4v_pretrain.setting_files import read_settings
from qd4v_tools.pretrain import pretrain
from qd4v_tools.train_seg import train_seg

QUICK = {"steps": 2, "batch_size": 4, "size": 32}


def test_any_folder_of_pictures_gives_an_ensemble_that_carries_its_recipe(
    backbone, tmp_path, caplog
):
    for index in range(3):
        write_picture(tmp_path / "loose" / f"{index}.png", seed=index)
    run, options = tmp_path / "run", {**QUICK, "members": 4, "rate": 1e-6}
    metrics = pretrain(
        data=tmp_path / "loose", backbone=backbone, work_dir=run, cfg_options=options, seed=5
    )

    spec = load_ensemble(run / "ensemble.safetensors").spec
    assert (spec.num_members, spec.recipe["steps"], spec.recipe["seed"]) == (4, 2, 5)
    assert str(tmp_path) not in str(spec)
    assert read_settings(Recipe, run / "config.yaml", {}).members == 4
    assert metrics == json.loads((run / "metrics.json").read_text())
    assert (metrics["baseline"], metrics["agreement"][4]) == (None, 100)
    assert len((run / "steps.jsonl").read_text().splitlines()) == 2
    assert "member 3" in (run / "report.html").read_text()
    assert "collapsed into one" in caplog.text
    assert "still differ, by their dilations. To part them, pre-train with more" in caplog.text
    assert "top1" not in caplog.text
    report = (run / "report.html").read_text()
    assert "collapsed into one" in report
    assert report.count("data:image/png") == 2  # the radar and the loss curves
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("diversity")] == [1, 2]


def test_labelled_pictures_give_each_outputs_top1(backbone, labelled, tmp_path):
    metrics = pretrain(
        "configs/pretrain/supervised.yaml",
        data=labelled,
        backbone=backbone,
        work_dir=tmp_path / "run",
        cfg_options=QUICK,
    )
    assert (metrics["format"], metrics["split"], metrics["metric"]) == (1, "val", "top1")
    assert {metrics["baseline"], metrics["fused"], *metrics["members"]} <= {0, 25, 50, 75, 100}
    assert metrics["classes"] == ["c0", "c1", "c2", "c3"]
    assert '"quality"' in (tmp_path / "run" / "steps.jsonl").read_text()


def test_a_mistake_leaves_the_earlier_run_alone(backbone, labelled, scenes, tmp_path, refused):
    run, cut = tmp_path / "run", tmp_path / "cut.safetensors"
    pretrain(data=labelled, backbone=backbone, work_dir=run, cfg_options=QUICK)
    cut.write_bytes(backbone.read_bytes()[:5000])
    (tmp_path / "empty").mkdir()
    torch.save({"x": torch.zeros(1)}, tmp_path / "wrong.pth")
    before = contents(run)
    command = ["pretrain", "--data", labelled, "--backbone", backbone, "--work-dir", run]
    assert "already holds a run" in refused(*command)
    for flags, cause in [
        (["--data", tmp_path / "nowhere"], "nowhere does not exist"),
        (["--backbone", "resnet19"], "Did you mean"),
        (["--backbone", cut], "cut off"),
        (["--backbone", run], "is an input"),
        (["--data", scenes, "--cfg-options", "objective=supervised"], "objective=distill"),
        (["--cfg-options", "step=1"], "Did you mean 'steps'"),
        (["--cfg-options", "steps"], "KEY=VALUE"),
        (["--data", tmp_path / "empty"], "holds 0 pictures"),
        (["--data", labelled, "--cfg-options", "accumulate=3"], "multiple of 3"),
        (["--cfg-options", "classes=3", "objective=supervised"], "the backbone has 4"),
        (["--cfg-options", "map_weight=0", "logit_weight=0"], "Nothing would keep"),
        (["--cfg-options", "transforms=[flop]"], "Did you mean 'flip'"),
        (["--backbone", tmp_path / "wrong.pth"], "holds no ResNet or ConvNeXt"),
        (["--device", "cuda:99"], "does not exist"),
    ]:
        assert cause in refused(*command, "--overwrite", *flags)
    (labelled / "train" / "c0" / "empty.jpg").touch()
    assert "empty.jpg" in refused(*command, "--overwrite")
    assert contents(run) == before


def test_a_users_targets_and_transforms_are_trained_measured_and_shown(
    backbone, labelled, tmp_path
):
    flags = {"data": labelled, "backbone": backbone, "work_dir": tmp_path / "run"}
    metrics = pretrain("targets.yaml", cfg_options=QUICK, **flags)
    assert metrics["targets"] == [
        {"grey": "blind", "jitter": "blind"},
        {"flip": "sensitive", "rotation": 0.5},
    ]
    assert metrics["invariance"]["transforms"][:4] == ["flip", "grey", "jitter", "rotation"]
    assert "→0." in (tmp_path / "run" / "report.html").read_text()


def test_a_backbone_with_no_classifier_is_distilled_by_its_maps(labelled, tmp_path):
    ensemble = tiny_ensemble(0)
    ensemble.use_projector((8,))
    save_ensemble(ensemble, tmp_path / "e.safetensors")
    flags = {"data": labelled, "backbone": tmp_path / "e.safetensors", "cfg_options": QUICK}
    metrics = pretrain(work_dir=tmp_path / "run", **flags)
    assert (metrics["baseline"], metrics["agreement"][0]) == (None, None)
    record = json.loads((tmp_path / "run" / "steps.jsonl").read_text().splitlines()[0])
    assert set(record) == {"step", "rate", "loss", "diversity", "maps"}


@pytest.mark.parametrize("family", [slow("test_resnet"), "test_convnext"])
def test_an_early_branch_point_reaches_a_segmenter(family, scenes, tmp_path):
    save_ensemble(tiny_ensemble(0, family), tmp_path / "e.safetensors")
    options = {**QUICK, "members": 1, "branch_stage": 3}
    flags = {"backbone": tmp_path / "e.safetensors", "cfg_options": options}
    pretrain(data=scenes, work_dir=tmp_path / "qd", **flags)
    metrics = train_seg(data=scenes, backbone=tmp_path / "qd", work_dir=tmp_path / "seg")
    alone = train_seg(data=scenes, backbone=tmp_path / "e.safetensors", work_dir=tmp_path / "one")
    assert metrics["baseline"] == pytest.approx(alone["baseline"], abs=3)
    assert metrics["members"][0] != metrics["baseline"]
