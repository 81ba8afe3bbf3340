import subprocess
import sys

import pytest
from samples import ROOT, assert_same_update

from qd4v_pretrain.checkpoint import load_ensemble
from qd4v_pretrain.step_log import read_steps
from qd4v_tools.pretrain import pretrain

QUICK = {"members": 2, "steps": 3, "batch_size": 8, "size": 32, "nudge": 0.02}
SGD = {"optimiser": "sgd", "updates": "plain", "rank": 0, "rate": 0.01}


def torchrun(data, backbone, run, options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["--data", data, "--backbone", backbone, "--work-dir", run, "--device", "cpu"]
    flags += ["--cfg-options", *(f"{key}={value}" for key, value in options.items())]
    script = ["--nproc-per-node", "2", ROOT / "tools" / "pretrain.py", *flags]
    return subprocess.run([sys.executable, *launcher, *script], capture_output=True, text=True)


@pytest.mark.parametrize(
    "options",
    [
        {"reuse": 2},
        {**SGD, "objective": "supervised", "diversity": "pairwise", "accumulate": 2},
        {**SGD, "objective": "moco", "moco_queue": 11, "train_classifier": True},
    ],
)
def test_two_processes_give_the_update_of_one(backbone, labelled, tmp_path, options):
    options = {**QUICK, **options}
    one, two, start = (tmp_path / name for name in ("one", "two", "start"))
    result = torchrun(labelled, backbone, two, options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on 2 processes") == result.stdout.count("Report:") == 1
    flags = {"data": labelled, "backbone": backbone, "device": "cpu"}
    pretrain(**flags, work_dir=one, cfg_options=options)
    pretrain(**flags, work_dir=start, cfg_options={**options, "steps": 1, "rate": 1e-20})

    states = (load_ensemble(run).members.state_dict() for run in (one, two, start))
    # Adam turns a gradient that is all rounding error into a step of full size.
    assert_same_update(*states, tolerance=1e-3 if "optimiser" in options else 0.01)
    assert read_steps(two)[-1] == pytest.approx(read_steps(one)[-1], rel=1e-3, abs=1e-5)


def test_a_mistake_that_one_process_finds_stops_both_with_one_message(backbone, labelled, tmp_path):
    sorted(labelled.rglob("*.jpg"))[1].write_bytes(b"")  # among the second process's to check
    result = torchrun(labelled, backbone, tmp_path / "run", QUICK)
    assert result.returncode != 0
    assert result.stderr.count("qd4v: error:") == result.stderr.count("cannot be read") == 1
    assert not (tmp_path / "run").exists()
