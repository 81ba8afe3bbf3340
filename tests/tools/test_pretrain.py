import json

import pytest
from samples import contents, write_picture

from qd4v_pretrain.checkpoint import load_ensemble
from qd4v_pretrain.recipe import read_recipe
from qd4v_tools.pretrain import pretrain

QUICK = {"steps": 2, "batch_size": 4, "size": 32}


@pytest.fixture
def labelled(tmp_path):
    for index in range(12):
        split = "val" if index > 7 else "train"
        write_picture(tmp_path / "data" / split / f"c{index % 4}" / f"{index}.jpg", seed=index)
    return tmp_path / "data"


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
    assert read_recipe(run / "config.yaml", {}).members == 4
    assert metrics == json.loads((run / "metrics.json").read_text())
    assert (metrics["baseline"], metrics["agreement"][4]) == (None, 100)
    assert len((run / "steps.jsonl").read_text().splitlines()) == 2
    assert "member 3" in (run / "report.html").read_text()
    assert "hardly differ" in caplog.text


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
    assert '"labels"' in (tmp_path / "run" / "steps.jsonl").read_text()


def test_a_mistake_leaves_the_earlier_run_alone(backbone, labelled, scenes, tmp_path, refused):
    run, cut = tmp_path / "run", tmp_path / "cut.safetensors"
    pretrain(data=labelled, backbone=backbone, work_dir=run, cfg_options=QUICK)
    cut.write_bytes(backbone.read_bytes()[:5000])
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
        (["--device", "cuda:99"], "does not exist"),
    ]:
        assert cause in refused(*command, "--overwrite", *flags)
    (labelled / "train" / "c0" / "empty.jpg").touch()
    assert "empty.jpg" in refused(*command, "--overwrite")
    assert contents(run) == before
