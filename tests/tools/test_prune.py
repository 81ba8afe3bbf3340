import json

import pytest
import torch
from samples import contents
from seg_samples import metrics_of
from torch.utils.flop_counter import FlopCounterMode

from qd4v_dense.pixels.task.store import load_segmenter
from qd4v_tools.evaluate import evaluate
from qd4v_tools.prune import prune


def subsets_of(run):
    return json.loads((run / "subsets.json").read_text())["subsets"]


def test_the_report_sets_every_subsets_score_against_its_cost(seg_run):
    rows, report = subsets_of(seg_run), (seg_run / "report.html").read_text()
    assert [len(row["branches"]) for row in rows] == [1, 1, 1, 2, 2, 2, 3]
    assert all(
        f"<td>{', '.join(x['branches'])}</td><td>{x['mIoU']:.2f}</td>" in report for x in rows
    )
    assert all(row["milliseconds"] > 0 for row in rows)

    model = load_segmenter(seg_run).model.train()
    with FlopCounterMode(display=False) as counter:
        model.fused(torch.zeros(1, 3, 75, 100))
    # torch counts a multiply-add as two, and fvcore also counts norms and upsampling.
    assert rows[-1]["flops"] == pytest.approx(counter.get_total_flops() / 2, rel=0.1)
    assert rows[0]["flops"] < rows[3]["flops"] < rows[-1]["flops"] < 3 * rows[0]["flops"]


def test_the_best_held_out_subset_is_kept_whole_and_can_be_pruned_again(own_run, tmp_path):
    before, whole, best = contents(own_run), metrics_of(own_run), subsets_of(own_run)[3]
    two = prune(own_run, keep=2, work_dir=tmp_path / "two", device="cpu")
    assert (two["branches"], two["weights"]) == (best["branches"], pytest.approx(best["weights"]))
    assert all(two["scores"][name] == whole["scores"][name] for name in best["branches"])
    assert evaluate(tmp_path / "two", device="cpu") == two
    assert subsets_of(tmp_path / "two")[-1]["flops"] == best["flops"]
    sizes = [(run / "model.safetensors").stat().st_size for run in (tmp_path / "two", own_run)]
    assert sizes[0] < sizes[1]
    assert contents(own_run) == before

    one = prune(tmp_path / "two", keep=1, work_dir=tmp_path / "one", device="cpu")
    (name,) = one["branches"]
    assert one["fused"] == pytest.approx(whole["scores"][name]["mIoU"], abs=0.01)


def test_mistakes_are_named_before_anything_is_written(own_run, tmp_path, refused):
    before, new = contents(own_run), ["--work-dir", tmp_path / "new"]
    for keep in (0, 4):
        assert "from 1 to 3" in refused("prune", own_run, "--keep", keep, *new)
    assert "does not exist" in refused("prune", own_run, "--keep", 1, *new, "--data", "nowhere")
    assert "is an input" in refused(
        "prune", own_run, "--keep", 1, "--work-dir", own_run, "--overwrite"
    )
    assert not (tmp_path / "new").exists()
    assert contents(own_run) == before


@pytest.mark.parametrize("name", ["config.yaml", "model_final.pth"])
def test_pruning_a_detector_does_not_displace_a_users_file(det_run, tmp_path, refused, name):
    (tmp_path / name).write_text("mine")
    assert name in refused("prune", det_run, "--keep", 1, "--work-dir", tmp_path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]
