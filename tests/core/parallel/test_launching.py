"""Commands in two processes on the CPU, which torchrun starts, or the command itself."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from samples import QUICK_DETECTOR, QUICK_SHAPES, tiny_defaults

import qd4v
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
    words = ["train-det", "boxes_qd.yaml", "--data", str(voc), "--backbone", str(backbone)]
    words += ["SOLVER.MAX_ITER", "3"]
    assert main([*words, "--work-dir", str(tmp_path / "own"), "--num-gpus", "2"]) == 0
    subprocess.run([*TORCHRUN, "-m", "qd4v", *words, "--work-dir", tmp_path / "run"], check=True)
    torch.testing.assert_close(
        *(load_file(tmp_path / x / "model.safetensors") for x in ("run", "own"))
    )


@pytest.mark.slow
def test_two_machines_train_a_detector_and_the_first_owns_the_run(voc, backbone, tmp_path):
    words = [sys.executable, "-m", "qd4v", "train-det", "--data", voc, "--backbone", backbone]
    words += [word for pair in QUICK_DETECTOR.items() for word in pair]
    words += ["--num-machines", 2, "--dist-url", (tmp_path / "meeting").as_uri()]
    machines = [
        subprocess.Popen(
            map(str, [*words, "--machine-rank", rank, "--work-dir", tmp_path / str(rank)])
        )
        for rank in range(2)
    ]
    assert [machine.wait(timeout=600) for machine in machines] == [0, 0]
    assert "on 2 processes" in (tmp_path / "0/log.txt").read_text()
    assert json.loads((tmp_path / "0/metrics.json").read_text())["images"]["report"] == 4
    assert not (tmp_path / "1").exists()


@pytest.mark.slow
def test_started_processes_get_the_programs_data_sets_and_report_its_warnings(
    darts, backbone, tmp_path
):
    from detectron2.data.datasets import register_coco_instances

    labels = darts / "annotations" / "instances_train.json"
    register_coco_instances("darts in this process", {}, str(labels), darts / "images" / "train")
    options = {**QUICK_DETECTOR, "DATASETS.TRAIN": ("darts in this process",)}
    options |= {"QD4V.DATA.CLASSES": ["red", "blue", "left"], "INPUT.RANDOM_FLIP": "vertical"}
    options |= {"TEST.EVAL_PERIOD": 2}
    metrics = qd4v.train_det(backbone=backbone, work_dir=tmp_path, cfg_options=options, num_gpus=2)
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert any("A mirror would exchange" in warning for warning in metrics["warnings"])
    assert "Iteration 2: held-out AP" in (tmp_path / "log.txt").read_text()
    assert qd4v.evaluate(tmp_path)["fused"] == pytest.approx(metrics["fused"], abs=0.01)


def test_a_launcher_needs_torchrun(labelled, tmp_path, refused):
    words = ["linear-eval", "--data", labelled, "--work-dir", tmp_path / "run"]
    assert "-m qd4v linear-eval" in refused(*words, "--launcher", "pytorch")
