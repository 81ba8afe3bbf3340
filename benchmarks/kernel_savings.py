"""What each hand-written kernel saves of a whole command, from its first import to its report.

A command runs in a process of its own: once as it is, and once without each kernel that it uses.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from machine import describe_machine

# For each kernel, the names that are replaced to do without it, and what stands in for them.
WITHOUT = {
    "tiled convolutions": {"qd4v_core.models.accel.folding.can_tile": "lambda conv: False"},
    "banded attention": {"qd4v_core.models.accel.attention.bands_pay": "lambda tokens: False"},
    "RoIAlign": {"qd4v_dense.det.fast_layers._ROIAlign": "resolve('detectron2.layers.ROIAlign')"},
}
COMMANDS = {
    "train-seg, float32": (
        "train-seg camvid_qd.py --data {part}/camvid --backbone resnet18.a1_in1k "
        "--cfg-options model.backbone.amp=False",
        ["tiled convolutions"],
    ),
    "train-det": (
        "train-det bccd_qd.yaml --data {part}/bccd --backbone {ensemble} "
        "SOLVER.MAX_ITER {iterations}",
        ["RoIAlign"],
    ),
    "default train-seg": ("train-seg --data {part}/camvid", ["banded attention"]),
}


def thin(source: Path, target: Path, every: int) -> None:
    """Links to every n-th image of each split's list, and to its labels."""
    lists = {x: x.read_text().splitlines()[::every] for x in source.rglob("*.txt")}
    lists = {x: lines for x, lines in lists.items() if x.stem in ("train", "val", "test")}
    stems = {Path(line.split()[0]).stem for lines in lists.values() for line in lines}
    for path in [*lists, *(x for x in source.rglob("*.*") if x.stem in stems)]:
        (own := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if path in lists:
            own.write_text("\n".join(lists[path]))
        else:
            own.symlink_to(path.resolve())


def seconds_of(words: Sequence[str], variants: Sequence[Mapping[str, str]]) -> list[float]:
    """The processes take turns of half a second, so that a drifting machine slows all alike."""
    with tempfile.TemporaryDirectory() as runs:
        children, times = [], [0.0] * len(variants)
        for index, replaced in enumerate(variants):
            flags = [words[0], "--work-dir", f"{runs}/{index}", *words[1:]]
            command = [sys.executable, "-c", _program(replaced), *flags]
            own = {**os.environ, "QD4V_CACHE": f"{runs}/cache {index}"}
            children.append(subprocess.Popen(command, stdout=sys.stderr, env=own))
            children[-1].send_signal(signal.SIGSTOP)
        while running := [i for i, child in enumerate(children) if child.poll() is None]:
            for index in running:
                start = time.perf_counter()
                children[index].send_signal(signal.SIGCONT)
                try:
                    children[index].wait(0.5)
                except subprocess.TimeoutExpired:
                    children[index].send_signal(signal.SIGSTOP)
                times[index] += time.perf_counter() - start
    if any(child.returncode for child in children):
        raise SystemExit(f"qd4v {' '.join(words)} failed.")
    return times


def _program(replaced: Mapping[str, str]) -> str:
    lines = ["import gc, sys", "from pkgutil import resolve_name as resolve"]
    lines += ["gc.set_threshold(100_000)"]  # as the command would have, before these imports
    for name, stand_in in replaced.items():
        module, _, attribute = name.rpartition(".")
        lines += [f"resolve({name!r})", f"resolve({module!r}).{attribute} = {stand_in}"]
    return "\n".join([*lines, "from qd4v_tools.cli import main", "sys.exit(main())"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/, bccd/ and so on")
    parser.add_argument("--backbone", required=True, help="an ensemble of ResNet-18")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--every", type=int, default=1, help="cuts images and steps by this factor")
    args = parser.parse_args()
    times, saved = {}, {}
    part = tempfile.TemporaryDirectory()
    for name in ("camvid", "bccd"):
        thin(args.data / name, Path(part.name, name), args.every)
    given = {"part": part.name, "ensemble": args.backbone, "iterations": 1500 // args.every}
    for name in args.only:
        command, kernels = COMMANDS[name]
        words = [x.format(**given) for x in command.split()]
        times[name], *others = seconds_of(words, [{}, *(WITHOUT[x] for x in kernels)])
        for kernel, without in zip(kernels, others, strict=True):
            times[f"{name}, without {kernel}"] = without
            saved[f"{name}: {kernel}"] = round(1 - times[name] / without, 2)
    seconds = {name: round(x, 1) for name, x in times.items()}
    print(json.dumps({"machine": describe_machine(), "seconds": seconds, "saved": saved}, indent=2))


if __name__ == "__main__":
    main()
