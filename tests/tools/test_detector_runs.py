"""What ``train-det`` chooses, what it leaves to the user, and how its runs go on."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from samples import QUICK_DETECTOR, ROOT, assert_same_state, tiny_defaults

import qd4v
from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.task import trainer
from qd4v_dense.det.task.presets import preset_values
from qd4v_dense.det.task.scale import sizes_for_boxes
from qd4v_dense.det.task.settings import read_config, variant
from qd4v_tools.scenes import write_voc_scenes

pytestmark = pytest.mark.lengthy

DEFAULT = ROOT / "configs" / "folder_det.yaml"
ONE_STEP = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 1, "QD4V.VIEWS": 1}


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_run_with_folds_resumes_where_it_stopped_and_trains_no_fold_twice(
    backbone, tmp_path, monkeypatch
):
    write_voc_scenes(tmp_path / "data", {"train": 10}, (96, 96))
    options = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 6, "SOLVER.CHECKPOINT_PERIOD": 2}
    flags = {"data": tmp_path / "data", "backbone": backbone, "folds": 2, "cfg_options": options}
    whole = qd4v.train_det(work_dir=tmp_path / "whole", **flags)
    steps, stops, seed = [], [4], trainer._Seeds.before_step

    def counted(hook):
        if hook.trainer.iter in stops:  # which a fold, with its 3 iterations, never reaches
            stops.clear()
            raise KeyboardInterrupt
        steps.append(hook.trainer.iter)
        seed(hook)

    monkeypatch.setattr(trainer._Seeds, "before_step", counted)
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        qd4v.train_det(work_dir=run, **flags)
    for expected in ([2, 3, 4, 5], []):
        steps.clear()
        resumed = qd4v.train_det(work_dir=run, resume=True, **flags)
        assert steps == expected
        assert resumed["scores"] == whole["scores"]
        assert_same_state(*(load_file(x / "model.safetensors") for x in (run, tmp_path / "whole")))
    qd4v.train_det(work_dir=run, resume=True, cfg_options={"SOLVER.MAX_ITER": 8})
    assert steps == [0, 1, 2, 3, 0, 1, 2, 3, 6, 7]


def test_a_pruned_run_with_no_score_remembers_where_its_data_has_moved(backbone, tmp_path):
    write_voc_scenes(tmp_path / "data", {"train": 6}, (96, 96))
    flags = {"backbone": backbone, "folds": 2, "cfg_options": ONE_STEP}
    qd4v.train_det(data=tmp_path / "data", work_dir=tmp_path / "run", **flags)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    pruned = qd4v.prune(tmp_path / "run", keep=1, work_dir=tmp_path / "pruned", data=moved)
    assert pruned["fused"] is None
    assert config_of(tmp_path / "pruned")["QD4V"]["DATA"]["ROOT"] == str(moved)


def test_a_config_keeps_what_it_sets_though_that_is_the_shipped_value(darts, tmp_path, monkeypatch):
    tiny_defaults(tmp_path, monkeypatch)
    (tmp_path / "base.yaml").write_text(f"_BASE_: {DEFAULT}\nQD4V: {{CONTEXT: False}}")
    (tmp_path / "mine.yaml").write_text("_BASE_: base.yaml\nQD4V: {VIEWS: 0, TILES: {SIDE: 0}}")
    options = {**QUICK_DETECTOR, "SOLVER.MAX_ITER": 1}
    run = tmp_path / "run"
    qd4v.train_det(tmp_path / "mine.yaml", data=darts, work_dir=run, cfg_options=options)
    chosen = config_of(run)
    own = chosen["QD4V"]
    assert (own["CONTEXT"], own["VIEWS"], own["TILES"]["SIDE"]) == (False, 0, 0)
    shipped = read_config(DEFAULT, {}).MODEL.ANCHOR_GENERATOR.SIZES
    assert chosen["MODEL"]["ANCHOR_GENERATOR"]["SIZES"] != shipped


@pytest.mark.parametrize("header", [True, False])
def test_training_starts_from_a_pruned_runs_weights(shapes_run, tmp_path, header):
    pruned, weights = tmp_path / "pruned", tmp_path / "weights.pth"
    before = qd4v.prune(shapes_run, keep=1, work_dir=pruned)
    stored = torch.load(pruned / "model_final.pth", weights_only=True)
    torch.save(stored if header else {"model": stored["model"]}, weights)  # as 0.1 wrote it
    options = {"MODEL.WEIGHTS": weights, "SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 1e-9}
    after = qd4v.train_det(pruned / "config.yaml", work_dir=tmp_path / "run", cfg_options=options)
    assert after["sources"] == before["sources"]
    assert after["fused"] == pytest.approx(before["fused"], abs=0.1)


@pytest.mark.parametrize(
    ("names", "flip"),
    [
        (("left hand", "right hand"), "none"),
        (("turnLeft", "stop"), "none"),
        (("a", "b"), "horizontal"),
    ],
)
def test_classes_with_sides_are_not_mirrored(own_darts, backbone, tmp_path, names, flip):
    for path in (own_darts / "annotations").iterdir():
        document = json.loads(path.read_text())
        for category, name in zip(document["categories"], names, strict=True):
            category["name"] = name
        path.write_text(json.dumps(document))
    run = tmp_path / "run"
    qd4v.train_det(data=own_darts, backbone=backbone, work_dir=run, cfg_options=ONE_STEP)
    assert config_of(run)["INPUT"]["RANDOM_FLIP"] == flip


def test_every_device_gets_the_same_choices(tmp_path):
    write_voc_scenes(tmp_path, {"train": 2}, (128, 96))
    truths = check_boxes(read_boxes(tmp_path).splits, ["ball", "house", "tree"]).truths["train"]
    chosen = []
    for device in ("cpu", "cuda"):
        cfg = read_config(DEFAULT, {"MODEL.DEVICE": device})
        chosen.append([preset_values(cfg, (), truths), sizes_for_boxes(cfg, truths)])
    assert chosen[0] == chosen[1]


def test_small_objects_get_sizes_for_whole_images_where_tiles_are_turned_off():
    box, neither = np.array([[0.0, 0, 20, 20]]), np.zeros((2, 1), bool)
    truth = GroundTruth(Path("-"), (4000, 3000), box, np.zeros(1, int), *neither)
    cfg = read_config(DEFAULT, {})
    cfg = variant(cfg, preset_values(cfg, ["QD4V.TILES.SIDE"], [truth]))
    assert (cfg.QD4V.TILES.SIDE, cfg.INPUT.MIN_SIZE_TEST) == (0, 384)
