"""The whole life cycle of a segmenter, where mmsegmentation cannot be imported."""

import json
import subprocess
import sys

import pytest
from samples import write_image
from seg_samples import metrics_of

pytestmark = pytest.mark.lengthy

PROGRAM = """
import json, sys
sys.modules.update(dict.fromkeys(["mmcv", "mmengine", "mmseg"]))
from qd4v_tools.cli import main
json.dump([main(words) for words in json.loads(sys.argv[1])], open("statuses.json", "w"))
"""


def run_without_it(folder, *commands):
    """Gives their exit statuses, and what they said."""
    words = json.dumps([command.split() for command in commands])
    command = [sys.executable, "-c", PROGRAM, words]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "statuses.json").read_text()), result.stderr


@pytest.mark.parametrize("config", ["", "folder_qd.py"])
def test_every_command_works(scenes, backbone, tmp_path, config):
    write_image(tmp_path / "unlabelled" / "a.png")
    images = scenes / "images" / "val"
    quick = "--cfg-options train_cfg.steps=4 train_cfg.max_locations=2000 model.fusion.price=0"
    inputs = f"--data {scenes} --backbone {backbone}"
    train = f"train-seg {config} {inputs} --work-dir run --folds 2 --max-side 64 {quick}"
    sliding = " ".join(
        f"model.test_cfg.{x}" for x in ("mode=slide", "crop_size=48,48", "stride=40,40")
    )
    statuses, said = run_without_it(
        tmp_path,
        train,
        f"{train} --resume",
        f"train-seg run/config.py --work-dir again --folds 0 --cfg-options {sliding}",
        "evaluate run",
        f"audit {inputs} --work-dir audit --folds 2 {quick}",
        "prune run --keep 1 --work-dir pruned",
        f"predict pruned {images} --out predicted",
        "suggest run unlabelled --count 1 --out suggested",
        "distill run --steps 2 --work-dir student" + ("" if config else f" --backbone {backbone}"),
        "export student --out student.onnx",
    )
    assert not any(statuses), said
    assert len(list(tmp_path.glob("predicted/*.png"))) == 5


def test_what_needs_the_framework_says_how_to_install_it(scenes, backbone, own_run, tmp_path):
    inputs = f"--data {scenes} --backbone {backbone} --work-dir new"
    statuses, said = run_without_it(
        tmp_path, f"train-seg folder_qd_sgd.py {inputs}", f"evaluate {own_run} --tta"
    )
    assert statuses == [2, 2]
    assert said.count('pip install ".[seg]"') == 2
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_two_processes_give_the_folds_of_one(scenes, backbone, tmp_path):
    train = f"train-seg folder_qd.py --data {scenes} --backbone {backbone} --folds 2 --work-dir"
    assert run_without_it(tmp_path, f"{train} one")[0] == [0]
    (tmp_path / "program.py").write_text(PROGRAM)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = json.dumps([f"{train} two --launcher pytorch".split()])
    command = [sys.executable, *launcher, "--nproc-per-node", "2", "program.py", words]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    one, two = metrics_of(tmp_path / "one"), metrics_of(tmp_path / "two")
    assert two["fused"] == pytest.approx(one["fused"], abs=0.05)
    each = one["cross_validation"]["each"]
    assert two["cross_validation"]["each"] == pytest.approx(each, abs=0.05)
