"""Commands whose first process hands work to torchrun's others, with two processes on the CPU."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from samples import QUICK_SHAPES, tiny_defaults

from qd4v_tools.cli import main

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
# One launch for both commands, since importing is most of its time.
PROGRAM = """
import json, sys
from qd4v_core.parallel.processes import process_group
from qd4v_tools.cli import main
with process_group("gloo"):
    sys.stdout.write(f"statuses {[main(words) for words in json.loads(sys.argv[1])]}")
"""


@pytest.mark.lengthy
def test_detectors_and_readouts_are_trained_under_torchrun(
    darts, readout_run, backbone, tmp_path, monkeypatch
):
    vit, _, resnet = tiny_defaults(tmp_path, monkeypatch)
    options = {**QUICK_SHAPES, "SOLVER.MAX_ITER": 3, "QD4V.DETAIL": resnet}
    detecting = ["train-det", "--data", darts, "--backbone", vit, "--folds", 2]
    detecting += [word for pair in options.items() for word in pair]
    probing = ["linear-eval", "--data", readout_run.parent / "data", "--backbone", backbone]
    probing += ["--cfg-options", "cache=null", "--launcher", "pytorch"]
    commands = [
        [*detecting, "--work-dir", tmp_path / "det"],
        [*probing, "--work-dir", tmp_path / "readout"],
        [*probing, "--work-dir", tmp_path / "readout"],  # which is taken
    ]
    (tmp_path / "program.py").write_text(PROGRAM)
    words = json.dumps([list(map(str, command)) for command in commands])
    done = subprocess.run(
        [*TORCHRUN, tmp_path / "program.py", words], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "statuses [0, 0, 2]" in done.stdout, done.stderr
    assert done.stderr.count("qd4v: error") == 1

    assert "on 2 processes" in (tmp_path / "det/log.txt").read_text()
    assert "mask_AP" in json.loads((tmp_path / "det/metrics.json").read_text())
    shared, alone = (
        load_file(x / "model.safetensors") for x in (tmp_path / "readout", readout_run)
    )
    torch.testing.assert_close(shared, alone, atol=1e-2, rtol=1e-2)


@pytest.mark.slow
def test_torchruns_processes_train_the_detector_that_its_own_do(voc, backbone, tmp_path):
    words = ["train-det", "--data", str(voc), "--backbone", str(backbone), "SOLVER.MAX_ITER", "3"]
    assert main([*words, "--work-dir", str(tmp_path / "own"), "--num-gpus", "2"]) == 0
    subprocess.run([*TORCHRUN, "-m", "qd4v", *words, "--work-dir", tmp_path / "run"], check=True)
    torch.testing.assert_close(
        *(load_file(tmp_path / x / "model.safetensors") for x in ("run", "own"))
    )


def test_a_launcher_needs_torchrun(labelled, tmp_path, refused):
    words = ["linear-eval", "--data", labelled, "--work-dir", tmp_path / "run"]
    assert "-m qd4v linear-eval" in refused(*words, "--launcher", "pytorch")
