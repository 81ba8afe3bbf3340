"""``tests/counting.py`` and its line in the table of tasks are all that a new task needs."""

import json
from pathlib import Path

import counting
import numpy as np
import pytest
from samples import contents, write_discs

import qd4v
from qd4v_tools.cli import main
from qd4v_tools.tasks import TASKS, given, options_of, train_task


@pytest.fixture
def train(monkeypatch, tmp_path, backbone):
    monkeypatch.setitem(TASKS, "counter", counting.ENTRY)
    write_discs(tmp_path / "data", 60, seed=0)

    def run(folds=None, l2=0.1, **how):
        flags = given(data=tmp_path / "data", folds=folds)
        options = options_of("counter", flags, {"backbone": backbone, "l2": l2})
        return train_task("counter", None, options, tmp_path / "run", device="cpu", **how)

    return run


def test_it_is_written_in_under_200_lines():
    assert len(Path(counting.__file__).read_text().splitlines()) < 200


def test_a_small_set_is_scored_in_folds_with_an_interval(train, tmp_path):
    metrics = train()
    folds = metrics["cross_validation"]
    assert (metrics["task"], metrics["split"]) == ("counting", "cross-validation")
    assert (folds["folds"], folds["images"]) == (5, 60)
    low, high = metrics["intervals"]["fused"]
    assert 60 < low < metrics["fused"] <= high  # always guessing 4 would score about 33
    sizes = [len(x) for x in json.loads((tmp_path / "run/splits.json").read_text())["folds"]]
    assert np.average(folds["each"], weights=sizes) == pytest.approx(metrics["fused"])
    assert "Cross-validation" in (tmp_path / "run/report.html").read_text()


def test_it_is_scored_again_only_on_images_that_it_has_not_learnt(train, tmp_path):
    metrics, run = train(folds=0), tmp_path / "run"
    assert metrics["split"] == "part of train"
    assert qd4v.evaluate(run)["scores"] == metrics["scores"]

    write_discs(other := tmp_path / "other", 12, seed=1)
    learnt = json.loads((run / "splits.json").read_text())["fit"][0]
    (other / "0.png").write_bytes((tmp_path / "data" / learnt).read_bytes())
    assert qd4v.evaluate(run, data=other)["images"]["report"] == 11
    assert json.loads((run / "metrics.json").read_text())["scores"] == metrics["scores"]


def test_it_loads_and_predicts_what_evaluate_scores(train, tmp_path):
    train()
    run, other, out = (tmp_path / name for name in ("run", "other", "out"))
    counts = write_discs(other, 12, seed=1)
    model = qd4v.load(run)
    found = {name: model(other / name).count for name in counts}
    right = np.mean([abs(found[name] - count) <= 1 for name, count in counts.items()])
    assert 100 * right == pytest.approx(qd4v.evaluate(run, data=other)["fused"])

    assert main(["predict", str(run), str(other), "--out", str(out)]) == 0
    written = json.loads((out / "results.json").read_text())
    assert {row["file_name"]: row["count"] for row in written} == pytest.approx(found, abs=1e-3)


def test_its_run_is_guarded_like_any_other(train, tmp_path, refused):
    metrics, run = train(), tmp_path / "run"
    before = contents(run)
    with pytest.raises(qd4v.InputError, match="already holds a run"):
        train()
    with pytest.raises(qd4v.InputError, match=r"l2 was 0\.1 and is now 5"):
        train(l2=5, resume=True)
    assert "is for segmenters" in refused("evaluate", run, "--tta")
    assert contents(run) == before
    assert train(resume=True)["scores"] == metrics["scores"]
