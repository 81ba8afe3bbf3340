"""The benchmark of score against time. Its peers take a fixed number of steps here."""

import math
from argparse import Namespace

import detectors
import machine
import pytest
import timm
import torch
from peers import curves, faster_rcnn, plan, unet
from peers.budgets import choose_lr
from samples import ROOT

from qd4v_dense.data.boxes.data import check_boxes, read_boxes

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("best", "chosen", "trials"), [(1e-3, 1e-3, 3), (3e-3, 3e-3, 4), (1e-4, 1e-4, 5), (1, 0.03, 5)]
)
def test_the_search_goes_on_while_an_end_is_the_best(best, chosen, trials):
    tried = []
    assert choose_lr(lambda lr: tried.append(lr) or -abs(math.log(lr / best)), 1e-3) == chosen
    assert len(tried) == trials


def test_the_peers_rate_is_chosen_on_val_and_a_second_run_measures_nothing(tmp_path, monkeypatch):
    calls = []

    def peer(lr, _, split):
        calls.append((lr, split))
        return {"score": 50 - abs(math.log(lr / 3e-3)) if split == "val" else 1 / lr, "steps": 9}

    monkeypatch.setattr(plan, "run_ours", lambda *_: {"score": 70, "seconds": 60})
    monkeypatch.setattr(plan, "_unet", lambda *_: (peer, 1e-3))
    for _ in range(2):
        plan.measure_set(Namespace(results=tmp_path / "new", skip=["best"]), "dubai")
    assert calls[4:] == [(3e-3, "test")] * 3
    results = curves.read_results(tmp_path / "new")
    drawn = curves.curves_of("dubai", results["dubai"]["points"])
    assert [x["seconds"] for x in drawn["Fine-tuned U-Net"]] == [20, 60, 180]
    assert [x["preset"] for x in drawn["QD4V"]] == ["fast", "default"]
    curves.draw(results, tmp_path / "plot.png")
    lines = curves.table(results).splitlines()
    assert "| U-Net, three times that | **333.3** in 3.0 min | 333.3 |" in lines
    assert not any("`best`" in line for line in lines)

    monkeypatch.setattr(plan, "describe_machine", lambda: "another")
    assert plan.Points(tmp_path / "new/dubai.json").stored["points"] == {}


@pytest.mark.parametrize(("default", "trial"), [(60, 60), (300, 240), (1500, 500)])
def test_a_trial_is_a_third_of_our_time_unless_that_is_short(default, trial, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "run_ours", lambda *_: {"score": 70, "seconds": default})
    monkeypatch.setattr(plan, "_faster_rcnn", lambda *_: (lambda *_: {"score": 1}, 1e-3))
    plan.measure_set(Namespace(results=tmp_path, skip=[]), "bccd")
    assert curves.read_results(tmp_path)["bccd"]["points"]["val, lr 0.001"]["seconds"] == trial


def test_a_processor_with_bfloat16_is_another_machine(monkeypatch):
    described = set()
    for has in (False, True):
        monkeypatch.setattr(machine, "has_bfloat16", lambda _, has=has: has)
        described.add(machine.describe_machine())
    assert len(described) == 2


def test_the_pages_table_is_the_stored_results():
    table = curves.table(curves.read_results(ROOT / "benchmarks/results/peers"))
    assert f"<!-- peers -->\n{table}\n<!-- end -->" in (ROOT / "docs/results.md").read_text()


@torch.no_grad()
def test_the_stock_detectors_backbone_is_timms():
    image, (_, detector) = torch.randn(1, 3, 64, 64), faster_rcnn.stock_detector(3, 64, CPU)
    expected = timm.create_model(faster_rcnn.RESNET, pretrained=True).eval().forward_features(image)
    torch.testing.assert_close(
        detector.backbone.bottom_up(image)["res5"], expected, atol=1e-3, rtol=0
    )


@pytest.mark.slow
def test_the_unet_learns(scenes, monkeypatch):
    monkeypatch.setattr(unet, "_CROP", 64)
    train, val = (
        [(x, scenes / f"masks/{split}/{x.stem}.png") for x in (scenes / "images" / split).iterdir()]
        for split in ("train", "val")
    )
    assert unet.fit_and_score(train, val, 6, 3e-3, [i / 40 for i in range(40)], CPU)["score"] > 30


@pytest.mark.slow
def test_the_stock_detector_learns(voc, monkeypatch):
    def with_fewer_proposals(*given):
        cfg, model = stock(*given)
        model.roi_heads.batch_size_per_image = 48
        model.proposal_generator.post_nms_topk = {True: 100, False: 100}
        return cfg, model

    stock = faster_rcnn.stock_detector
    monkeypatch.setattr(faster_rcnn, "stock_detector", with_fewer_proposals)
    data = read_boxes(voc, ["train"])
    train = check_boxes(data.splits, data.class_names()).truths["train"]
    scored, gone = detectors.labels_of(voc, "train", None), [i / 50 for i in range(50)]
    assert faster_rcnn.fit_and_score(train, scored, 0.003, gone, CPU)["score"] > 10
