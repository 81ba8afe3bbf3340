import json
import shutil
import subprocess
import sys

import pytest
from samples import assert_same_update

from qd4v_core.models.loading import load_ensemble
from qd4v_core.storage.tensor_files import read_tensors
from qd4v_pretrain.train.resuming import STATE
from qd4v_pretrain.train.step_log import read_steps
from qd4v_tools.pretrain import pretrain

QUICK = {"members": 2, "steps": 3, "batch_size": 8, "size": 32, "nudge": 0.02}
QUICK["precision"] = "float32"
SGD = {"optimiser": "sgd", "updates": "plain", "rank": 0, "lr": 0.01}


CASES = {
    "default": {"reuse": 2},
    "supervised": {**SGD, "objective": "supervised", "diversity": "pairwise", "accumulate": 2},
    "moco": {**SGD, "objective": "moco", "moco_queue": 11, "train_classifier": True},
}
# One launch for all, since starting is most of the time. In the last, only the second process is
# told to stop.
EACH = """
import json, os, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from qd4v_core.parallel.processes import process_group
from qd4v_tools.pretrain import main
*commands, stopped = json.loads(sys.argv[1])
steps = []
def count(*_):
    steps.append(1)
    if len(steps) == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), 15)
with process_group("gloo"):
    for words in commands:
        try:
            main(words)
        except SystemExit:
            pass
    register_optimizer_step_post_hook(count)
    print(f"status {main(stopped)}", flush=True)
"""
COUNTING_THREADS = """
import gc, os, sys, torch
from qd4v_core.parallel.processes import process_group
gc.disable()
with process_group("gloo", init_method=sys.argv[1], world_size=1, rank=0):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model.cycle = [model, torch.optim.SGD(model.parameters())]
    del model
    inside = len(os.listdir("/proc/self/task"))
print(inside, len(os.listdir("/proc/self/task")))
"""


def test_a_groups_threads_end_with_it(tmp_path):
    words = [sys.executable, "-c", COUNTING_THREADS, (tmp_path / "store").as_uri()]
    inside, after = map(int, subprocess.check_output(words, text=True).split()[-2:])
    assert after <= inside - 2  # gloo has two workers


@pytest.mark.slow
def test_two_processes_give_the_update_of_one_and_stop_together(backbone, labelled, tmp_path):
    def command(name, data, options):
        flags = ["--data", data, "--backbone", backbone, "--work-dir", tmp_path / name]
        flags += ["--device", "cpu", "--cfg-options"]
        return [*map(str, flags), *(f"{k}={v}" for k, v in {**QUICK, **options}.items())]

    broken = shutil.copytree(labelled, tmp_path / "broken")
    sorted(broken.rglob("*.jpg"))[1].write_bytes(b"")  # among the second process's to check
    commands = [command(name, labelled, options) for name, options in CASES.items()]
    commands += [command("refused", broken, {}), command("stopped", labelled, {"steps": 9})]
    (tmp_path / "each.py").write_text(EACH)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = [sys.executable, *launcher, "--nproc-per-node", "2", tmp_path / "each.py"]
    result = subprocess.run(
        [*words, json.dumps(commands)], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("on 2 processes"), result.stdout.count("Report:")) == (4, 3)
    assert result.stderr.count("qd4v: error:") == result.stderr.count("is empty") == 1
    assert not (tmp_path / "refused").exists()
    assert result.stdout.count("status 143") == 2
    assert read_tensors(tmp_path / "stopped" / STATE, "pre-training state")[1]["step"] == 2

    flags = {"data": labelled, "backbone": backbone, "device": "cpu"}
    for name, own in CASES.items():
        options = {**QUICK, **own}
        one, two, start = (tmp_path / f"{name}{end}" for end in ("1", "", "0"))
        pretrain(**flags, work_dir=one, cfg_options=options)
        pretrain(**flags, work_dir=start, cfg_options={**options, "steps": 1, "lr": 1e-20})
        states = (load_ensemble(run).members.state_dict() for run in (one, two, start))
        # Adam turns a gradient that is all rounding error into a step of full size.
        assert_same_update(*states, tolerance=1e-3 if "optimiser" in options else 0.01)
        assert read_steps(two)[-1] == pytest.approx(read_steps(one)[-1], rel=1e-3, abs=1e-5)
