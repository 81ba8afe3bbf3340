"""The benchmark of score against time. Its peers take a fixed number of steps here."""

from argparse import Namespace

import detectors
import machine
import pytest
import torch
from peers import curves, detr, fine_tuned, plan, trees
from samples import ROOT

from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_tools.scenes import write_voc_scenes

CPU = torch.device("cpu")


def test_each_peer_gets_twice_our_time_and_a_second_run_measures_nothing(tmp_path, monkeypatch):
    calls = []

    def peer(_, name, kind, learnt, split):
        calls.append((kind, learnt, split))
        return lambda lr, *_: {"score": 1 / lr, "steps": 9}

    monkeypatch.setattr(plan, "run_ours", lambda *_: {"score": 70, "seconds": 60})
    monkeypatch.setattr(plan, "_segmenter", peer)
    args = Namespace(results=tmp_path / "new", skip=["best", "U-Net"], device="cpu")
    for _ in range(2):
        plan.measure_set(args, "dubai")
    peers = ("Fine-tuned DINOv2-S", "Boosted trees")
    assert calls == [(x, ["train", "val"], "test") for x in peers]
    results = curves.read_results(tmp_path / "new")
    drawn = curves.curves_of("dubai", results["dubai"]["points"])
    assert [x["seconds"] for x in drawn["Boosted trees"]] == [120]
    assert [x["preset"] for x in drawn["QD4V"]] == ["fast", "default"]
    curves.draw(results, tmp_path / "plot.png")
    lines = curves.table(results).splitlines()
    assert "| Boosted trees, twice the time | **10.0** in 2.0 min | 10.0 |" in lines
    assert not any("`best`" in line or "U-Net" in line for line in lines)

    calls.clear()
    plan.try_rates(Namespace(**vars(args), try_lr=[0.1], seconds=1), "dubai")
    assert [call[1:] for call in calls] == [(["train"], "val")] * 2

    monkeypatch.setattr(plan, "describe_machine", lambda: "another")
    assert plan.Points(tmp_path / "new/dubai.json").stored["points"] == {}


def test_a_processor_with_bfloat16_is_another_machine(monkeypatch):
    described = set()
    for has in (False, True):
        monkeypatch.setattr(machine, "has_bfloat16", lambda _, has=has: has)
        described.add(machine.describe_machine())
    assert len(described) == 2


def test_the_pages_table_is_the_stored_results():
    table = curves.table(curves.read_results(ROOT / "benchmarks/results/peers"))
    assert f"<!-- peers -->\n{table}\n<!-- end -->" in (ROOT / "docs/results.md").read_text()


def train_and_val(scenes):
    return (
        [(x, scenes / f"masks/{split}/{x.stem}.png") for x in (scenes / "images" / split).iterdir()]
        for split in ("train", "val")
    )


@pytest.mark.slow
@pytest.mark.parametrize("network", [fine_tuned.UNet, fine_tuned.DinoSegformer])
def test_a_fine_tuned_peer_learns(scenes, network, monkeypatch):
    monkeypatch.setattr(network, "crop", 64 // network.divisor * network.divisor)
    gone = [i / 40 for i in range(40)]
    found = fine_tuned.fit_and_score(network, *train_and_val(scenes), 6, 3e-3, gone, CPU)
    assert found["score"] > 30


@pytest.mark.slow
@pytest.mark.parametrize("most_predicted", [10**7, 10**4])
def test_the_trees_learn_until_their_time_is_up(scenes, most_predicted, monkeypatch):
    monkeypatch.setattr(trees, "_PIXELS", 4000)
    monkeypatch.setattr(trees, "_MOST_PREDICTED", most_predicted)
    found = trees.fit_and_score(*train_and_val(scenes), 6, 0.3, [0] * 20, CPU)
    assert found["steps"] == 20
    assert found["score"] > 30


@pytest.mark.slow
def test_detr_learns(tmp_path):
    write_voc_scenes(voc := tmp_path, {"train": 4}, (320, 256))  # it sees at a stride of 32
    data = read_boxes(voc, ["train"])
    train = check_boxes(data.splits, data.class_names()).truths["train"]
    scored, gone = detectors.labels_of(voc, "train", None), [i / 80 for i in range(80)]
    assert detr.fit_and_score(train, scored, 1e-4, gone, CPU)["score"] > 10
