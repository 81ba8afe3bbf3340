import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import survival
import torch
from box_samples import score_predictions
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from forms import ITEMS, as_coco, put, write_images
from PIL import Image
from safetensors.torch import load_file
from samples import QUICK_DETECTOR, ROOT, assert_same_state, assert_same_update, contents

from qd4v_core.models.loading import load_ensemble
from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det import add_qd4v_config
from qd4v_dense.det.data import batches
from qd4v_dense.det.task import trainer
from qd4v_dense.det.task.scale import sizes_for_boxes
from qd4v_dense.det.task.settings import read_config, variant
from qd4v_tools.cli import main
from qd4v_tools.evaluate import evaluate
from qd4v_tools.predict import predict
from qd4v_tools.scenes import write_voc_scenes
from qd4v_tools.train_det import train_det

PAIRS = [str(word) for pair in QUICK_DETECTOR.items() for word in pair]


def command(data, backbone, run, *more, config=("boxes_qd.yaml",)):
    flags = ["--data", data, "--backbone", backbone, "--work-dir", run, "--device", "cpu"]
    return [str(word) for word in ("train-det", *config, *flags, *PAIRS, *more)]


def weights(run):
    return load_file(run / "model.safetensors")


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def stop_at(monkeypatch, iteration):
    def stop(hook):
        seed(hook)
        if hook.trainer.iter == iteration:
            raise KeyboardInterrupt

    seed = trainer._Seeds.before_step
    monkeypatch.setattr(trainer._Seeds, "before_step", stop)


def test_a_run_learns_reports_and_leaves_the_backbone_as_it_was(det_run, backbone):
    metrics, ensemble = metrics_of(det_run), load_ensemble(backbone)
    assert (metrics["task"], metrics["metric"], metrics["split"]) == ("detection", "AP", "test")
    assert (len(metrics["members"]), metrics["classes"]) == (2, ["ball", "house", "tree"])
    assert sum(metrics["weights"]) == pytest.approx(1)
    assert metrics["scores"]["fused"]["AP50"] > 10
    assert (det_run / "report.html").read_text().count("data:image/") == 13
    assert "total_loss" in (det_run / "log.txt").read_text()
    stored, parts = (
        weights(det_run),
        {"trunk": ensemble.trunk, "branches.2": ensemble.baseline.stages},
    )
    for name, part in parts.items():
        expected = part.state_dict(prefix=f"backbone.{name}.")
        assert_same_state({key: stored[key] for key in expected}, expected)


def test_pycocotools_agrees_on_what_predict_writes(det_run, own_voc, tmp_path):
    for path in (own_voc / "Annotations").iterdir():  # pycocotools has no difficult boxes
        path.write_text(path.read_text().replace("<difficult>1", "<difficult>0"))
    run = shutil.copytree(det_run, tmp_path / "run")
    metrics = evaluate(run, data=own_voc)
    (path,) = predict(run, own_voc / "JPEGImages", out=tmp_path / "out")
    truths = check_boxes(read_boxes(own_voc).splits, metrics["classes"]).truths["test"]
    expected = [metrics["scores"]["fused"][name] for name in ("AP", "AP50", "AP75")]
    assert score_predictions(path, truths, metrics["classes"]) == pytest.approx(expected, abs=0.01)
    assert len(list((tmp_path / "out" / "overlays").iterdir())) == 15


def test_default_predictor_gives_the_fused_boxes_without_the_backbones_file(det_run, voc, tmp_path):
    cfg = get_cfg()
    add_qd4v_config(cfg)
    cfg.merge_from_file(str(det_run / "config.yaml"))
    cfg.MODEL.WEIGHTS, cfg.QD4V.BACKBONE = str(det_run / "model_final.pth"), str(tmp_path / "gone")
    image = voc / "JPEGImages" / "scene_0012.jpg"
    found = DefaultPredictor(cfg)(np.array(Image.open(image))[..., ::-1])["instances"]
    written = json.loads(predict(det_run, image, out=tmp_path)[0].read_text())
    assert written
    assert found.scores.tolist() == pytest.approx([x["score"] for x in written], abs=1e-5)
    corners = np.array([x["bbox"][:2] for x in written])
    assert found.pred_boxes.tensor[:, :2].numpy() == pytest.approx(corners, abs=0.01)


def test_evaluating_repeats_the_score_and_keeps_it_from_other_data(det_run, tmp_path):
    run = shutil.copytree(det_run, tmp_path / "run")
    (run / "metrics.json").unlink()
    flags = ["--config-file", run / "config.yaml", "--eval-only", "MODEL.WEIGHTS"]
    assert main(["train-det", *map(str, flags), str(run / "model_final.pth")]) == 0
    assert metrics_of(run) == metrics_of(det_run)
    write_voc_scenes(tmp_path / "other", {"val": 3}, (128, 96), seed=100)
    assert evaluate(run, data=tmp_path / "other")["split"] == "val"
    assert metrics_of(run) == metrics_of(det_run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["voc_qd.yaml", "voc_qd_finetune.yaml"])
def test_the_voc_configs_train_resume_and_evaluate(backbone, tmp_path, monkeypatch, name):
    kit, whole, broken = (tmp_path / x for x in ("VOCdevkit", "whole", "broken"))
    write_voc_scenes(kit / "VOC2007", {"trainval": 3, "test": 2}, (128, 96))
    write_voc_scenes(kit / "VOC2012", {"trainval": 3}, (96, 128), seed=10)
    options = [
        "SOLVER.MAX_ITER",
        6,
        "SOLVER.CHECKPOINT_PERIOD",
        2,
        "INPUT.MIN_SIZE_TRAIN",
        "(64,96)",
    ]
    config = ["--config-file", ROOT / "configs" / name]
    assert main(command(kit, backbone, whole, *options, config=config)) == 0
    with monkeypatch.context() as patches:
        stop_at(patches, 4)
        assert main(command(kit, backbone, broken, *options, config=config)) == 130
    assert main(["train-det", "--work-dir", str(broken), "--resume"]) == 0
    assert "Resuming after iteration 2" in (broken / "log.txt").read_text()
    assert_same_state(weights(whole), weights(broken))

    metrics = evaluate(broken)
    assert (metrics["rule"], metrics["images"]) == (
        "voc07",
        {"fit": 5, "held_out": 1, "report": 2},
    )
    tuned, key = "finetune" in name, "stages.2.0.conv1.weight"
    assert metrics["baseline"] is None if tuned else metrics["weights"][-1] == 0
    start = load_ensemble(backbone).trunk.state_dict()[key]
    assert torch.equal(weights(whole)[f"backbone.trunk.{key}"], start) != tuned


def test_a_finished_run_can_go_on_but_not_with_other_settings(det_run, tmp_path, refused):
    run = shutil.copytree(det_run, tmp_path / "run")
    again = ["train-det", "--work-dir", str(run), "--resume"]
    assert "SEED was 0" in refused(*again, "--seed", 1)
    assert main([*again, "SOLVER.MAX_ITER", "112", "TEST.EVAL_PERIOD", "111"]) == 0
    assert metrics_of(run)["fit"]["iterations"] == 112
    assert "Iteration 111: held-out AP" in (run / "log.txt").read_text()


@pytest.mark.slow
def test_two_processes_take_the_mean_of_the_steps_that_each_would_take_alone(
    voc, backbone, tmp_path, monkeypatch
):
    method = survival.preloaded_context().get_start_method()  # which saves importing twice
    start_processes = partial(torch.multiprocessing.start_processes, start_method=method)
    monkeypatch.setattr(torch.multiprocessing, "spawn", start_processes)
    one_step = ["SOLVER.MAX_ITER", 1, "QD4V.OPTIMISER", "sgd", "SOLVER.BASE_LR", 0.1]
    one_step += ["MODEL.BACKBONE.FREEZE_AT", 2, "SOLVER.WARMUP_ITERS", 0]
    assert main(command(voc, backbone, tmp_path / "both", *one_step, "--num-gpus", 2)) == 0
    assert "on 2 processes" in (tmp_path / "both" / "log.txt").read_text()

    def alone(rank):
        """One process, with that rank's half of the batch and its seed."""
        start, run, real = {}, tmp_path / str(rank), trainer.build_optimiser

        def noting_the_start(cfg, model):
            start.update({name: x.detach().clone() for name, x in model.named_parameters()})
            return real(cfg, model)

        with monkeypatch.context() as patch:
            told = {"get_rank": lambda: rank, "get_world_size": lambda: 2}
            for module in (batches, trainer):
                patch.setattr(module, "comm", SimpleNamespace(**{**vars(module.comm), **told}))
            patch.setattr(trainer, "build_optimiser", noting_the_start)
            assert main(command(voc, backbone, run, *one_step)) == 0
        return start, weights(run)

    (start, first), (_, second) = alone(0), alone(1)
    mean = {name: (first[name] + second[name]) / 2 for name in start}
    for part in ("backbone.", "detectors."):
        own = {name: x for name, x in start.items() if name.startswith(part)}
        assert_same_update(mean, weights(tmp_path / "both"), own, 0.01)


@pytest.mark.slow
def test_two_processes_that_diverge_stop_with_one_message(voc, backbone, tmp_path, refused):
    words = command(voc, backbone, tmp_path, "--num-gpus", 2, "SOLVER.BASE_LR", 1e20)
    assert "Lower SOLVER.BASE_LR" in refused(*words)


def test_a_diverging_loss_stops_and_resumes_from_the_last_good_checkpoint(
    voc, backbone, tmp_path, refused
):
    options = ["SOLVER.MAX_ITER", 30, "SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.WARMUP_FACTOR", 1e-24]
    words = command(voc, backbone, tmp_path, *options, "SOLVER.BASE_LR", 1e20)
    assert "Lower SOLVER.BASE_LR" in refused(*words)
    assert not (tmp_path / "model.safetensors").exists()
    assert main([*words, "SOLVER.BASE_LR", "0.001", "SOLVER.MAX_ITER", "4", "--resume"]) == 0
    assert "Resuming after iteration 1" in (tmp_path / "log.txt").read_text()


def test_empty_images_train_and_names_stay_text(own_voc, backbone, tmp_path):
    name = "<b>=é$^$</b>"
    for index, path in enumerate(sorted((own_voc / "Annotations").iterdir())):
        text = path.read_text().replace("tree", name.replace("<", "&lt;"))
        path.write_text(re.sub("<object>.*</object>", "", text) if index < 7 else text)
    flags = {"data": own_voc, "backbone": backbone, "device": "cpu"}
    options = {**QUICK_DETECTOR, "QD4V.DATA.EMPTY_IMAGES": "background"}
    metrics = train_det("boxes_qd.yaml", work_dir=tmp_path / "run", cfg_options=options, **flags)
    assert (metrics["classes"][0], metrics["images"]["fit"]) == (name, 8)
    assert "<b>=" not in (tmp_path / "run" / "report.html").read_text()
    assert evaluate(tmp_path / "run")["classes"][0] == name


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["SOLVER.MAX_ITERS", 5], "Did you mean 'SOLVER.MAX_ITER'"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER is 'many'"),
        (["SOLVER.MAX_ITER"], "not pairs"),
        (["SOLVER.IMS_PER_BATCH", 3, "--num-gpus", 2], "a multiple of the 2"),
        (["MODEL.KEYPOINT_ON", True], "no object in"),
        (["MODEL.KEYPOINT_ON", True], "has keypoints. Turn it off"),
        (["MODEL.RPN.IN_FEATURES", "[p9]"], "cannot build or run"),
        (["MODEL.WEIGHTS", ROOT / "setup.py"], "not written by train-det"),
        (["QD4V.DATA.CLASSES", "[ball,house]"], "'tree'"),
        (["QD4V.FUSION.METHOD", "best"], "'simplex' or 'equal'"),
        (["QD4V.OUTPUTS", "members"], "Did you mean 'QD4V.BRANCHES'"),
        (["--amp"], "needs a GPU"),
    ],
)
def test_a_mistake_leaves_the_earlier_run_alone(det_run, voc, backbone, refused, words, cause):
    before = contents(det_run)
    assert cause in refused(*command(voc, backbone, det_run, "--overwrite", *words))
    assert contents(det_run) == before


def test_a_split_with_no_box_and_another_commands_run_are_refused(
    own_voc, backbone, seg_run, tmp_path, refused
):
    assert "run of train-seg" in refused(*command(own_voc, backbone, seg_run, "--resume"))
    for index in range(8, 11):
        (own_voc / "Annotations" / f"scene_{index:04}.xml").write_text("<annotation/>")
    assert "3 held-out images" in refused(*command(own_voc, backbone, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_predict_does_not_replace_a_users_file(det_run, voc, tmp_path, refused):
    (tmp_path / "detections.json").write_text('{"mine": 1}')
    assert "would be lost" in refused("predict", det_run, voc / "JPEGImages", "--out", tmp_path)


def test_the_default_size_grows_for_small_boxes_in_large_images(caplog):
    def fitted(size, side):
        cfg = read_config(ROOT / "configs" / "boxes_qd.yaml", {"MODEL.DEVICE": "cpu"})
        corners = np.array([[0.0, 0, side, side]])
        truth = GroundTruth(Path("-"), size, corners, *np.zeros((3, 1)))
        cfg = variant(cfg, sizes_for_boxes(cfg, [truth]))
        return cfg.INPUT.MIN_SIZE_TRAIN[0], cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST

    assert fitted((4000, 3000), 400) == fitted((128, 96), 3) == (288, 288, 512)
    assert fitted((4000, 3000), 84) == (576, 576, 1024)
    assert "tiles them" not in caplog.text
    assert fitted((4000, 3000), 10)[0] == 800
    assert "tiles them" in caplog.text


@pytest.mark.slow
def test_unsplit_images_are_scored_again_on_the_same_part(backbone, tmp_path):
    write_images(tmp_path / "data", "images/{n}.png")
    put(tmp_path / "data" / "all.json", as_coco(ITEMS))
    assert main(command(tmp_path / "data" / "all.json", backbone, tmp_path / "run")) == 0
    stored = metrics_of(tmp_path / "run")
    assert stored["split"] == "part of train"
    assert evaluate(tmp_path / "run", device="cpu") == stored
