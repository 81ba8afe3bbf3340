"""Runs that are killed, stopped, or out of space. benchmarks/survival.py kills many more."""

import os
import resource
import signal

import pytest
import survival
from samples import contents, slow
from torch.optim.optimizer import register_optimizer_step_post_hook

from qd4v_core import runs
from qd4v_tools.cli import main

pytestmark = pytest.mark.lengthy


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survival")
    survival.write_inputs(folder)
    return folder


@pytest.mark.parametrize(
    "name",
    ["sgd", "pretrain", "solver", "decoder", "detection", slow("instances"), slow("lp-ft")],
)
def test_killed_commands_end_as_unbroken_ones(inputs, name):
    """Once with a checkpoint to go on from, and once with only the report left to write."""
    # lp-ft keeps its best epoch, which is the second, so that one must come after the kill.
    checkpoint = (f"/{runs.CHECKPOINTS}/", 2 if name == "lp-ft" else 3)
    training = (runs.MODEL, 1) if name in ("solver", "decoder") else checkpoint
    assert survival.survives_at(name, inputs, [training, ("/report.html", 1)])


@pytest.mark.slow
def test_a_command_that_is_killed_at_random_moments_ends_as_an_unbroken_one(inputs):
    tried, same = survival.survive("sgd", inputs, kills=2)
    assert same == tried


def signal_at(step, number):
    """Sends it to this process, at one of the optimiser's steps."""
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == step:
            os.kill(os.getpid(), number)

    return register_optimizer_step_post_hook(count)


@pytest.fixture
def hearing_ctrl_c():
    """A job in the background is born ignoring it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("name", "number", "rarely", "resumed"),
    [
        ("pretrain", signal.SIGINT, "save_seconds=999", "after step 5"),
        (
            "fine-tuning",
            signal.SIGTERM,
            "default_hooks.checkpoint.interval=99",
            "after iteration 5",
        ),
        slow("detection", signal.SIGTERM, "SOLVER.CHECKPOINT_PERIOD=99", "after iteration 5"),
        slow("distill", signal.SIGTERM, "--steps=8", "after step 5"),
        slow("lp-ft", signal.SIGTERM, "epochs=3", "after 1 epochs"),
    ],
)
def test_a_stop_saves_and_a_full_disk_keeps_what_was_saved(
    inputs, tmp_path, capsys, refused, hearing_ctrl_c, name, number, rarely, resumed
):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    command = [*survival.command_for(name, inputs, run), rarely]
    assert main([*survival.command_for(name, inputs, unbroken), rarely]) == 0
    with signal_at(5, number):
        assert main(command) == 128 + number
    assert "--resume" in capsys.readouterr().out.splitlines()[-1]
    saved = contents(run / runs.CHECKPOINTS)
    assert "--resume or --overwrite" in refused(*command)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        assert "cannot be written" in refused(*command, "--resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run / runs.CHECKPOINTS) == saved

    assert "seed was 0" in refused(*command, "--resume", "--seed", 1).lower()
    assert main([*command, "--resume"]) == 0
    assert resumed in capsys.readouterr().out
    assert survival.result_of(run) == survival.result_of(unbroken)
    assert not list(run.rglob("*.partial*"))
