import csv
import json

import numpy as np
import pytest
from readout_samples import write_colours
from samples import tiny_ensemble
from scipy import stats

from qd4v_core.models.loading import save_ensemble
from qd4v_tools.compare import compare
from qd4v_tools.few_shot import few_shot
from qd4v_tools.invariance import invariance
from qd4v_tools.linear_eval import linear_eval


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def write_run(folder, data, fused, **more):
    metrics = {"format": 1, "task": "classification", "split": "test", "metric": "top1"}
    metrics |= {"data": data, "fused": fused, "baseline": 50, "members": [1], "weights": [1, 0]}
    metrics["outputs"] = ["member 0", "baseline"]  # as the first release wrote it
    folder.mkdir()
    (folder / "metrics.json").write_text(
        json.dumps({**metrics, "backbone": "r", "ensemble": "e", **more})
    )
    return folder


def test_methods_by_tasks_with_mean_ranks_and_names_kept_as_text(tmp_path):
    scores = [
        ("=a|b_c", "x", 60),
        ("=a|b_c", "x", 70),
        ("=a|b_c", "y", 50),
        ("m", "x", 40),
        ("m", "y", 55),
    ]
    named = [f"{m}={write_run(tmp_path / str(i), d, s)}" for i, (m, d, s) in enumerate(scores)]
    table = compare(named, out=tmp_path / "out")
    assert rows_of(tmp_path / "out" / "table.csv") == [
        ["Method", "x (top1)", "y (top1)", "Mean rank"],
        ["r", "50.0", "50.0", "2.25"],
        ["'=a|b_c", "65.0", "50.0", "1.75"],
        ["m", "40.0", "55.0", "2.0"],
    ]
    assert r"| =a\|b\_c | **65.0** ± 7.1 | 50.0 | 1.75 |" in table
    latex = (tmp_path / "out" / "table.tex").read_text()
    assert r"=a\textbar{}b\_c & \textbf{65.0} $\pm$ 7.1 & 50.0 & 1.75 \\" in latex


def test_a_fine_tuned_baseline_is_not_the_single_backbone(tmp_path):
    run = write_run(tmp_path / "a", "x", 60, fit={"fine_tuned": True})
    assert compare([run]).splitlines()[2:] == ["| e, fine-tuned | **60.0** | 1.00 |"]


def test_a_released_low_shot_run_and_a_task_with_only_sources_are_read(tmp_path):
    old = write_run(tmp_path / "a", "x", 60, task="low-shot", fit={"share": 0.05})
    assert "| x 5% (top1) |" in compare([old])
    other = write_run(tmp_path / "b", "x", 60, format=2, ensemble=None, sources=["p", "q"])
    assert [row.split("|")[1] for row in compare([other]).splitlines()[2:]] == [" q ", " p + q "]


def test_mistakes_are_named(tmp_path, refused):
    a, b = (write_run(tmp_path / name, "x", 60) for name in "ab")
    assert "Name them" in refused("compare", a, b)
    assert "finished run" in refused("compare", tmp_path)
    assert "Upgrade" in refused("compare", write_run(tmp_path / "c", "x", 1, format=3))
    (tmp_path / "table.tex").write_text("mine")
    assert "--overwrite" in refused("compare", a, "--out", tmp_path)
    (b / "metrics.json").write_text("{")
    assert "damaged" in refused("compare", b)


def test_runs_of_every_task_share_a_table(seg_run, det_run, backbone, tmp_path):
    flags = {"data": write_colours(tmp_path / "colours"), "backbone": backbone}
    linear_eval(work_dir=tmp_path / "a", shift=[tmp_path / "colours" / "val"], **flags)
    few_shot(work_dir=tmp_path / "b", ways=2, shots=1, episodes=5, **flags)
    compare([seg_run, det_run, tmp_path / "a", tmp_path / "b"], out=tmp_path / "out")
    header, single, fused = rows_of(tmp_path / "out" / "table.csv")
    assert [name.split()[-1] for name in header[1:3]] == ["(mIoU)", "(AP)"]
    assert header[3:6] == ["colours (top1)", "colours to val (top1)", "colours 2-way 1-shot (top1)"]
    stored = json.loads((seg_run / "metrics.json").read_text())
    assert (float(single[1]), float(fused[1])) == (stored["baseline"], stored["fused"])


def test_preferences_are_pearsons_r_over_the_members(tmp_path, refused):
    save_ensemble(tiny_ensemble(4), tmp_path / "e.safetensors")
    flags = {"data": write_colours(tmp_path / "colours"), "backbone": tmp_path / "e.safetensors"}
    measured = invariance(work_dir=tmp_path / "i", **flags)["invariance"]
    options = {"fuse_baseline": False, "fusion": "least_squares"}
    weights = linear_eval(work_dir=tmp_path / "a", cfg_options=options, **flags)["weights"]
    assert np.ptp(weights[:4]) > 0.01
    other = write_run(tmp_path / "other", "x", 1)
    compare([tmp_path / "a", other], out=tmp_path / "out", invariance=tmp_path / "i")
    header, row = rows_of(tmp_path / "out" / "preferences.csv")
    crop = np.array(measured["centred"])[:4, measured["transforms"].index("crop")]
    assert float(row[header.index("crop")]) == pytest.approx(stats.pearsonr(weights[:4], crop)[0])
    assert (tmp_path / "out" / "preferences.png").stat().st_size > 5000
    assert "their ensemble" in refused(
        "compare", other, "--invariance", tmp_path / "i", "--out", tmp_path
    )
