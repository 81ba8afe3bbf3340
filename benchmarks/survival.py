"""Kills each training command at random moments, resumes it, and compares with an unbroken run.

The data is generated and the network tiny, so that a run spends much of its time writing files.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from darts import write_darts
from safetensors.torch import load_file

from qd4v_core.models.defaults import SAM2
from qd4v_core.models.loading import save_ensemble
from qd4v_core.models.named import from_timm
from qd4v_tools.cli import main as qd4v
from qd4v_tools.scenes import draw_scene, write_scenes, write_voc_scenes
from qd4v_tools.tasks import TASKS

Write = tuple[str, int]  # a piece of a file's path, and which of the writes to such files

_CROPS = (
    "model.data_preprocessor.size=(64,64) train_dataloader.dataset.pipeline.3.crop_size=(64,64)"
)
_SGD = f"{_CROPS} train_cfg.max_iters=12 default_hooks.checkpoint.interval=2"
_DECODER = (
    "model.backbone.twice=baseline train_cfg.steps=10 train_cfg.decoder_steps=10 "
    "train_cfg.max_locations=2000 train_cfg.max_crops=50"
)
_DETECTOR = (
    "SOLVER.MAX_ITER=12 SOLVER.CHECKPOINT_PERIOD=2 INPUT.MIN_SIZE_TRAIN=(64,) "
    "INPUT.MIN_SIZE_TEST=64 MODEL.FPN.OUT_CHANNELS=32 MODEL.ROI_BOX_HEAD.FC_DIM=32 "
    "MODEL.RPN.POST_NMS_TOPK_TEST=20"
)
_SHAPES = (
    f"{_DETECTOR} MODEL.MASK_ON=True MODEL.KEYPOINT_ON=True QD4V.VIEWS=2 QD4V.SHAPES_PER_IMAGE=2 "
    "MODEL.ROI_MASK_HEAD.CONV_DIM=8 MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS=[8] "
    "TEST.DETECTIONS_PER_IMAGE=8"
)
_REFINED = (  # with masks from boxes alone, so that SAM 2 is kept whatever weight it gets
    f"{_DETECTOR} MODEL.MASK_ON=True QD4V.REFINER.SOURCE={SAM2} QD4V.REFINER.SCALE=1.0 "
    "QD4V.DATA.FOLDS=0 TEST.DETECTIONS_PER_IMAGE=4"
)
# The command, its data and its options.
COMMANDS = {
    "pretrain": (
        "pretrain",
        "masks",
        "steps=12 size=32 batch_size=4 save_seconds=0 report_images=4",
    ),
    "solver": ("train-seg folder_qd.py", "masks", "train_cfg.max_locations=2000 train_cfg.l2=0.01"),
    "decoder": ("train-seg", "masks", _DECODER),
    "sgd": ("train-seg folder_qd_sgd.py", "masks", _SGD),
    "fine-tuning": ("train-seg folder_qd_finetune.py", "masks", _SGD),
    "distill": ("distill --steps 8", "", ""),
    "detection": ("train-det boxes_qd.yaml", "boxes", _DETECTOR),
    "instances": ("train-det", "darts", _SHAPES),
    "refined": ("train-det", "boxes", _REFINED),
    "probe": ("linear-eval", "classes", "size=48 cache=null"),
    "lp-ft": ("linear-eval --method lp_ft", "classes", "size=48 epochs=3 batch_size=8"),
    "few-shot": ("few-shot --ways 2 --shots 1", "classes", "size=48 episodes=50"),
}
_PRELOADED = [
    *(entry.where.partition(":")[0] for entry in TASKS.values()),
    "qd4v_dense.seg.bridge",
    "qd4v_pretrain.train.pretraining",
    "qd4v_tools.readout.few_shot",
]


def write_inputs(folder: Path) -> None:
    torch.manual_seed(0)
    ensemble = from_timm(
        timm.create_model("test_resnet", num_classes=4, zero_init_last=False).eval()
    )
    ensemble.branch(1, 4)
    save_ensemble(ensemble, folder / "backbone.safetensors")
    counts = {"train": 8, "val": 3, "test": 3}
    write_scenes(folder / "masks", counts, (80, 64))
    write_voc_scenes(folder / "boxes", counts, (80, 64))
    write_darts(folder / "darts", counts, (96, 64))
    for index in range(36):
        path = folder / "classes" / ("train", "train", "val", "test")[index % 4] / str(index % 3)
        path.mkdir(parents=True, exist_ok=True)
        draw_scene((64, 48), index)[0].save(path / f"{index}.png")


def command_for(name: str, folder: Path, run: Path) -> list[str]:
    command, data, options = COMMANDS[name]
    if name == "distill":
        teacher = folder / "teacher"
        if not teacher.exists():
            with contextlib.redirect_stdout(io.StringIO()):
                qd4v(command_for("solver", folder, teacher))
        return [*command.split(), str(teacher), "--work-dir", str(run), "--device", "cpu"]
    flags = ["--data", folder / data, "--backbone", folder / "backbone.safetensors"]
    flags += ["--work-dir", run, "--device", "cpu", "--cfg-options"]
    return [*command.split(), *map(str, flags), *options.split()]


def result_of(run: Path) -> tuple[object, dict[str, bytes]]:
    (weights,) = [load_file(path) for path in run.glob("*.safetensors")] or [{}]
    assert (run / "report.html").read_text().endswith("</html>")
    tensors = {name: tensor.numpy().tobytes() for name, tensor in weights.items()}
    return json.loads((run / "metrics.json").read_text()), tensors


def _die_at(write: Write) -> None:
    """Files are written under another name and then renamed. This is the moment between."""
    (text, number), count = write, itertools.count(1)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and text in str(arguments[1]) and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def _child(words: Sequence[str], cache: str, write: Write | None) -> None:
    if write is not None:
        _die_at(write)
    os.environ["QD4V_CACHE"] = cache
    torch.set_num_threads(1)
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        sys.exit(qd4v(words))


def preloaded_context() -> Any:
    """Its processes start from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _attempt(
    words: Sequence[str], run: Path, seconds: float | None, write: Write | None = None
) -> int | None:
    """No time goes on imports, so the kills land on the work."""
    child = preloaded_context().Process(target=_child, args=(words, f"{run}-cache", write))
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode


def survive(name: str, folder: Path, kills: int, seed: int = 0) -> tuple[int, int]:
    """How many runs it took to place the kills, and how many of those ended as the unbroken one."""
    unbroken, chance = folder / name / "unbroken", random.Random(seed)
    _attempt(["--version"], unbroken, None)
    words, start = command_for(name, folder, unbroken), time.monotonic()
    assert _attempt(words, unbroken, None) == 0
    seconds, ends = time.monotonic() - start, list[bool]()
    while kills:
        run, flags, status = folder / name / f"run{len(ends)}", list[str](), None
        while status != 0:
            moment = chance.uniform(0, seconds) if kills else None
            status = _attempt([*command_for(name, folder, run), *flags], run, moment)
            assert status in (0, -signal.SIGKILL), f"{run} ended with {status}"
            kills, flags = kills - (status != 0), ["--resume"]
        ends.append(result_of(run) == result_of(unbroken))
    return len(ends), sum(ends)


def survives_at(name: str, folder: Path, writes: Sequence[Write]) -> bool:
    """Whether a run that is killed amid each of `writes` in turn ends as an unbroken one."""
    unbroken, run = folder / name / "whole", folder / name / "killed"
    assert _attempt(command_for(name, folder, unbroken), unbroken, None) == 0
    words = command_for(name, folder, run)
    for index, write in enumerate([*writes, None]):
        status = _attempt([*words, *["--resume"][:index]], run, None, write)
        assert status == (-signal.SIGKILL if write else 0), f"{run} ended with {status} at {write}"
    return result_of(run) == result_of(unbroken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for name in args.only:
            runs, same = survive(name, Path(scratch), args.kills, args.seed)
            print(f"{name}: {args.kills} kills in {runs} runs, of which {same} ended exactly alike")


if __name__ == "__main__":
    main()
