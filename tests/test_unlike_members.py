"""The three tasks know only the feature interface, so they run on members that are unlike."""

import pytest
from samples import QUICK_DETECTOR
from unlike import Unlike

import qd4v

pytestmark = pytest.mark.lengthy

USERS = ("qd4v_dense.pixels.backbone", "qd4v_dense.det.backbone", "qd4v_tools.readout.model")


@pytest.fixture
def flags(monkeypatch, backbone, tmp_path):
    for module in USERS:
        monkeypatch.setattr(f"{module}.load_extractor", lambda *_: Unlike())
    return {"backbone": backbone, "work_dir": tmp_path / "run"}


def assert_scores_again(metrics, run):
    assert metrics["branches"] == Unlike().names
    assert len({*metrics["members"], metrics["baseline"]}) > 1
    assert qd4v.evaluate(run)["scores"] == metrics["scores"]


@pytest.mark.parametrize("method", ["simplex", "concatenated_features"])
def test_segmentation(flags, scenes, method):
    metrics = qd4v.train_seg(
        "folder_qd.py", data=scenes, cfg_options={"model.fusion.method": method}, **flags
    )
    assert_scores_again(metrics, flags["work_dir"])


def test_features_of_unlike_widths_cannot_be_averaged(flags, scenes):
    options = {"model.fusion.method": "averaged_features"}
    with pytest.raises(qd4v.InputError, match="widths differ"):
        qd4v.train_seg("folder_qd.py", data=scenes, cfg_options=options, **flags)


def test_detection(flags, voc):
    options = {**QUICK_DETECTOR, "MODEL.BACKBONE.FREEZE_AT": 2}
    metrics = qd4v.train_det("boxes_qd.yaml", data=voc, cfg_options=options, **flags)
    assert metrics["branches"] == Unlike().names
    assert qd4v.evaluate(flags["work_dir"])["scores"] == metrics["scores"]


@pytest.mark.parametrize("method", ["probe", "lp_ft"])
def test_readouts(flags, labelled, method):
    options = {"epochs": 1, "cache": None}
    metrics = qd4v.linear_eval(data=labelled, method=method, cfg_options=options, **flags)
    assert metrics["branches"] == Unlike().names
    assert qd4v.evaluate(flags["work_dir"])["scores"] == metrics["scores"]
