"""A detector on tiny members and the real SAM 2, from training to the files that ship."""

import json
import shutil

import numpy as np
import onnx
import pytest
from darts import write_darts
from detectors import pycocotools_scores
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image
from safetensors.torch import load_file
from samples import QUICK_DETECTOR, assert_same_state, tiny_defaults

import qd4v
from qd4v_core.models import hub
from qd4v_core.models.accel.runtime import _openvino
from qd4v_core.models.defaults import SAM2
from qd4v_dense.boxes import refiner_fitting
from qd4v_dense.det import add_qd4v_config
from qd4v_dense.det.task import trainer

pytestmark = pytest.mark.lengthy

OPTIONS = {
    **QUICK_DETECTOR,
    **{"SOLVER.MAX_ITER": 60, "SOLVER.BASE_LR": 0.01, "QD4V.VIEWS": 2},
    **{"QD4V.PRECISION": "float32", "TEST.DETECTIONS_PER_IMAGE": 6},
    **{"QD4V.REFINER.SOURCE": SAM2, "QD4V.REFINER.SCALE": 1.3},
}


def read(path):
    return json.loads(path.read_text())


def score(model, darts, out, kind="bbox"):
    written = qd4v.predict(model, darts / "images/test", out=out, format="coco", min_score=0)
    labels = read(darts / "annotations/instances_test.json")
    return pycocotools_scores(labels, read(written[0]), kind)[0]


@pytest.fixture(scope="module")
def flags(tmp_path_factory, darts):
    """The darts with boxes alone, and a detector that is asked for masks."""
    folder = tmp_path_factory.mktemp("boxes")
    shutil.copytree(darts, folder / "data")
    for path in (folder / "data/annotations").iterdir():
        document = read(path)
        for entry in document["annotations"]:
            del entry["segmentation"]
        path.write_text(json.dumps(document))
    with pytest.MonkeyPatch.context() as patch:
        tiny_defaults(folder, patch)
        options = {**OPTIONS, "MODEL.MASK_ON": True}
        yield {"data": folder / "data", "preset": "fast", "cfg_options": options}


@pytest.fixture(scope="module")
def run(tmp_path_factory, flags):
    qd4v.train_det(work_dir=(run := tmp_path_factory.mktemp("refined") / "run"), **flags)
    return run


def test_boxes_alone_give_tighter_boxes_and_a_set_of_outlines(run, darts, tmp_path, monkeypatch):
    metrics = read(run / "metrics.json")
    assert metrics["fused"] > metrics["baseline"] + 5
    assert "mask_AP" not in metrics and metrics["licences"]["facebook/sam2.1-hiera-tiny"]
    assert "cannot be scored" in (run / "log.txt").read_text()
    assert "are not scored" in (run / "report.html").read_text()
    monkeypatch.setattr(hub, "fetch", lambda *_: pytest.fail("The run is not complete."))
    assert score(run, darts, tmp_path) == pytest.approx(metrics["fused"], abs=0.05)
    labels = read(darts / "annotations/instances_test.json")
    assert pycocotools_scores(labels, read(tmp_path / "annotations.json"), "segm")[0] > 40

    add_qd4v_config(cfg := get_cfg())
    cfg.merge_from_file(str(run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(run / "model_final.pth")
    image = Image.open(darts / "images/test/test_0.png")
    found, wanted = DefaultPredictor(cfg)(np.array(image)[..., ::-1]), qd4v.load(run)(image)
    assert found["instances"].pred_boxes.tensor.numpy() == pytest.approx(wanted.boxes, abs=0.01)
    assert (found["instances"].pred_masks.numpy() != wanted.masks).mean() < 1e-4


def test_its_file_has_the_refiner_at_any_size(run, darts, tmp_path):
    file, model = qd4v.load(qd4v.export(run, out=tmp_path / "model.onnx")), qd4v.load(run)
    for size in ((96, 64), (70, 90), (160, 100)):  # the last is in tiles
        image = Image.open(darts / "images/test/test_1.png").resize(size)
        found, wanted = file(image), model(image)
        assert found.boxes[:2] == pytest.approx(wanted.boxes[:2], abs=0.3)
        assert found.scores[:2] == pytest.approx(wanted.scores[:2], abs=0.01)
        assert wanted.masks[:2].any() and (found.masks[:2] != wanted.masks[:2]).mean() < 1e-3


def test_the_small_file_runs_in_openvino_and_says_what_it_lacks(run, darts, tmp_path, caplog):
    path = qd4v.export(run, out=tmp_path / "small.onnx", small=True)
    assert "SAM 2 is left out. It added" in caplog.text and "gives only boxes" in caplog.text
    kinds = {node.op_type for node in onnx.load(path).graph.node}
    assert "QuantizeLinear" in kinds
    assert not [kind for kind in kinds if kind in ("Loop", "Scan") or "Sequence" in kind]
    assert score(path, darts, tmp_path / "found") > read(run / "metrics.json")["baseline"] - 10
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled, file = _openvino().Core().compile_model(path, "CPU", settings), qd4v.load(path)
    for size in ((96, 64), (300, 170)):
        image = Image.open(darts / "images/test/test_1.png").resize(size)
        found = compiled(np.array(image)[None])
        assert found["scores"][0] == pytest.approx(file(image).scores[0], abs=0.05)


def test_it_resumes_exactly_on_each_side_of_the_refit(run, flags, tmp_path, monkeypatch):
    stops, seed = [41, 55], trainer._Seeds.before_step  # the refit comes before step 42

    def stopping(hook):
        if hook.trainer.iter in stops:
            stops.remove(hook.trainer.iter)
            raise KeyboardInterrupt
        seed(hook)

    monkeypatch.setattr(trainer._Seeds, "before_step", stopping)
    flags = {**flags, "cfg_options": {**flags["cfg_options"], "SOLVER.CHECKPOINT_PERIOD": 7}}
    for resume in (False, True):
        with pytest.raises(KeyboardInterrupt):
            qd4v.train_det(work_dir=tmp_path, resume=resume, **flags)
    before = qd4v.train_det(work_dir=tmp_path, resume=True)
    assert_same_state(*(load_file(x / "model.safetensors") for x in (run, tmp_path)))
    assert before["fit"] == read(run / "metrics.json")["fit"]

    # It has learnt from the held-out images, so they cannot fit another fusion.
    after = qd4v.train_det(work_dir=tmp_path, resume=True, cfg_options={"SOLVER.MAX_ITER": 100})
    assert after["fit"] == {**before["fit"], "iterations": 100}
    with pytest.raises(qd4v.InputError, match=r"QD4V\.FUSION\.IOU_THRESH was"):
        qd4v.train_det(work_dir=tmp_path, resume=True, cfg_options={"QD4V.FUSION.IOU_THRESH": 0.5})


def test_a_refiner_with_no_weight_is_not_stored_and_the_run_goes_on(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(refiner_fitting, "_LEAST_GAIN", 101)
    for iterations in (4, 5):
        options = {**OPTIONS, "SOLVER.MAX_ITER": iterations}
        own = {**flags, "cfg_options": options, "resume": iterations == 5}
        assert qd4v.train_det(work_dir=tmp_path, **own)["fit"]["refiner"]["box_weight"] == 0
        assert not any("refiner" in name for name in load_file(tmp_path / "model.safetensors"))
    assert "so it was left out" in (tmp_path / "report.html").read_text()


def test_a_few_images_fit_the_fusion_and_the_refiner_in_folds(flags, tmp_path):
    write_darts(tmp_path / "data", {"train": 6, "test": 2}, (96, 64))
    options = {**OPTIONS, "SOLVER.MAX_ITER": 3, "MODEL.MASK_ON": True}
    del options["QD4V.DATA.FOLDS"]
    own = {**flags, "data": tmp_path / "data", "cfg_options": options}
    metrics = qd4v.train_det(work_dir=tmp_path / "run", **own)
    assert metrics["images"] == {"fit": 6, "held_out": 0, "report": 2}
    assert metrics["cross_validation"]["folds"] == 5
    assert metrics["fit"]["refiner"]["objects"] == 12
    assert qd4v.train_det(work_dir=tmp_path / "run", resume=True)["scores"] == metrics["scores"]


def test_only_a_detector_has_a_small_file(seg_run, tmp_path, refused):
    assert "is for detectors" in refused("export", seg_run, "--small", "--out", tmp_path / "x.onnx")
