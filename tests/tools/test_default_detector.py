"""The default detector, with masks and keypoints, from training to pruning."""

import json
import shutil

import numpy as np
import pytest
from detectors import pycocotools_scores, write_mosaics
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image
from pycocotools import mask as coco_masks
from safetensors.torch import load_file
from samples import QUICK_DETECTOR, QUICK_SHAPES, assert_same_state, tiny_defaults

import qd4v
from qd4v_dense.det import add_qd4v_config

pytestmark = pytest.mark.lengthy


def read(path):
    return json.loads(path.read_text())


def labels_of(darts, split="test"):
    return read(darts / "annotations" / f"instances_{split}.json")


def as_coco(run, images, out, min_score=0, **flags):
    return read(qd4v.predict(run, images, out=out, format="coco", min_score=min_score, **flags)[0])


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    return tiny_defaults(tmp_path, monkeypatch)


def test_it_learns_boxes_masks_and_keypoints_and_says_what_it_chose(shapes_run):
    metrics, log = read(shapes_run / "metrics.json"), (shapes_run / "log.txt").read_text()
    assert len(set(metrics["sources"])) == len(metrics["weights"]) == 3
    assert min(metrics["fused"], metrics["mask_AP"], metrics["keypoint_AP"]) > 10
    assert "This will take about" in log
    page = (shapes_run / "report.html").read_text()
    assert all(words in page for words in ("Mask AP", "Keypoint AP", "left_fin 0.3"))


def test_pycocotools_agrees_on_the_data_set_that_predict_writes(shapes_run, darts, tmp_path):
    metrics = read(shapes_run / "metrics.json")
    found = as_coco(shapes_run, darts / "images" / "test", tmp_path)
    for kind, key in (("bbox", "fused"), ("segm", "mask_AP"), ("keypoints", "keypoint_AP")):
        score = pycocotools_scores(labels_of(darts), found, kind, sigma=0.3)[0]
        assert score == pytest.approx(metrics[key], abs=0.05)


def test_pre_labels_are_a_data_set_once_the_images_are_beside_them(shapes_run, darts, tmp_path):
    everything = as_coco(shapes_run, darts / "images" / "train", tmp_path / "all")
    least = float(np.median([x["score"] for x in everything["annotations"]]))
    sure = as_coco(shapes_run, darts / "images" / "train", tmp_path / "sure", min_score=least)
    scores = [[x["score"] for x in own["annotations"]] for own in (everything, sure)]
    assert [x for x in scores[0] if x >= least] == scores[1]
    assert len(sure["images"]) == 8
    shutil.copytree(darts / "images" / "train", tmp_path / "sure", dirs_exist_ok=True)
    found = qd4v.check(tmp_path / "sure", out=tmp_path / "checked", task="detection")
    assert sum(found["counts"]["train"]) == len(scores[1])
    assert any("tip, left_fin, right_fin" in note for note in found["notes"])


def test_detectron2s_predictor_gives_the_fused_masks_and_keypoints(shapes_run, darts, tmp_path):
    add_qd4v_config(cfg := get_cfg())
    cfg.merge_from_file(str(shapes_run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(shapes_run / "model_final.pth")
    image = darts / "images" / "test" / "test_0.png"
    found = DefaultPredictor(cfg)(np.array(Image.open(image))[..., ::-1])["instances"]
    written = read(qd4v.predict(shapes_run, image, out=tmp_path)[0])
    masks = np.stack([coco_masks.decode(x["segmentation"]) for x in written])
    assert masks.any()
    assert (masks != found.pred_masks.numpy()).mean() < 1e-4
    points = np.array([x["keypoints"] for x in written])
    assert found.pred_keypoints.flatten(1).numpy() == pytest.approx(points, abs=0.01)


def test_a_large_image_is_predicted_in_tiles(shapes_run, darts, tmp_path, caplog):
    (folder := tmp_path / "mosaics").mkdir()
    images, labels = darts / "images" / "train", labels_of(darts, "train")
    joined = write_mosaics(list(images.iterdir()), labels, folder)
    single = pycocotools_scores(labels, as_coco(shapes_run, images, tmp_path / "single"), "bbox")
    tiled, shrunk = (
        pycocotools_scores(joined, as_coco(shapes_run, folder, tmp_path / str(x), tile=x), "bbox")
        for x in (None, 0)
    )
    assert "are large, and were predicted in tiles" in caplog.text
    assert tiled[1] > max(0.6 * single[1], 2 * shrunk[1])


@pytest.mark.slow
def test_large_images_are_learnt_and_scored_in_tiles(darts, tiny, tmp_path):
    options = {**QUICK_SHAPES, "QD4V.TILES.SIDE": 64, "QD4V.TILES.ABOVE": 0}
    metrics = qd4v.train_det(data=darts, work_dir=tmp_path / "run", cfg_options=options)
    assert (metrics["tiled"], metrics["costs"]["size"]) == (4, [64, 64])
    assert qd4v.evaluate(tmp_path / "run") == metrics


def test_a_pruned_run_is_the_detector_that_was_kept(shapes_run, tmp_path, refused):
    whole = read(shapes_run / "metrics.json")
    (name,) = whole["fit"]["subsets"][0]["branches"]
    pruned = qd4v.prune(shapes_run, keep=1, work_dir=tmp_path / "run")
    assert pruned["sources"] == [whole["sources"][whole["branches"].index(name)]]
    for key in ("AP", "mask_AP", "keypoint_AP"):
        own = pruned["scores"][pruned["branches"][0]][key]
        assert own == pytest.approx(whole["scores"][name][key], abs=0.01)
    assert pruned["costs"]["flops"]["all"] < whole["costs"]["flops"]["all"]
    assert qd4v.evaluate(tmp_path / "run")["scores"] == pruned["scores"]
    assert "from 1 to 3" in refused("prune", shapes_run, "--keep", 4, "--work-dir", tmp_path / "x")


def test_branches_of_one_backbone_are_pruned_too(det_run, tmp_path):
    whole = read(det_run / "metrics.json")
    pruned = qd4v.prune(det_run, keep=2, work_dir=tmp_path / "run")
    expected = [whole["scores"][name]["AP"] for name in whole["fit"]["subsets"][1]["branches"]]
    assert [pruned["scores"][name]["AP"] for name in pruned["branches"]] == pytest.approx(expected)


@pytest.mark.slow
def test_what_is_not_kept_is_made_again_with_the_same_result(darts, tiny, tmp_path):
    for room in (4, 0):
        options = {**QUICK_SHAPES, "QD4V.KEEP_GB": room}
        qd4v.train_det(
            data=darts, work_dir=tmp_path / str(room), preset="fast", cfg_options=options
        )
    assert_same_state(*(load_file(tmp_path / x / "model.safetensors") for x in "40"))


def test_unused_labels_are_pointed_out_and_one_backbone_gets_the_default_heads(
    darts, backbone, tmp_path, caplog
):
    flags = {"data": darts, "backbone": backbone, "cfg_options": QUICK_DETECTOR, "device": "cpu"}
    assert "mask_AP" not in qd4v.train_det(work_dir=tmp_path, **flags)
    for words in (
        "configs/folder_det.yaml",
        "add MODEL.MASK_ON True",
        "add MODEL.KEYPOINT_ON True",
    ):
        assert words in caplog.text
    assert "NAME: QDROIHeads" in (tmp_path / "config.yaml").read_text()


@pytest.mark.slow
def test_flips_are_turned_off_where_the_pairs_are_unknown(own_darts, tiny, tmp_path, caplog):
    for path in (own_darts / "annotations").iterdir():
        path.write_text(path.read_text().replace("left_", "a ").replace("right_", "b "))
    options = {**QUICK_SHAPES, "SOLVER.MAX_ITER": 1}
    qd4v.train_det(data=own_darts, work_dir=tmp_path / "run", cfg_options=options)
    assert "Flips are turned off" in caplog.text
    assert "RANDOM_FLIP: none" in (tmp_path / "run" / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--min-score", 1.5], "--min-score is 1.5"),
        (["--tile", 8], "64 or more"),
        (["--map-back"], "is for segmenters"),
    ],
)
def test_predict_refuses_a_wrong_flag(shapes_run, darts, tmp_path, refused, words, cause):
    assert cause in refused("predict", shapes_run, darts, "--out", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


def test_corrected_pre_labels_are_not_replaced(shapes_run, darts, tmp_path, refused):
    words = ["predict", shapes_run, darts / "images/val", "--out", tmp_path, "--format", "coco"]
    edited = as_coco(shapes_run, darts / "images/val", tmp_path)
    edited["annotations"].pop()
    (tmp_path / "annotations.json").write_text(json.dumps(edited))
    assert "would be lost" in refused(*words)
    assert read(tmp_path / "annotations.json") == edited
