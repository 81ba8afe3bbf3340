"""Whole commands of this checkout against those of an earlier commit, with empty caches.

The loaded model is that which each side trained by default on the set. Its call is the median over
some test images, given one at a time, after one that warms it up. Both sides run in this
environment, so it must also have the packages that the earlier commit needs.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from machine import cold_cache, describe_machine
from suite import METHODS, SETS, lay_out, pairs_of
from turns import HERE, Command, seconds_of

_CALLS = """
import sys, time, qd4v
model = qd4v.load(sys.argv[1])
for image in sys.argv[2:]:
    start = time.perf_counter()
    model(image)
    print(time.perf_counter() - start)
"""
_CALLED_IMAGES = 8


def check_out(revision: str, target: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", revision], cwd=HERE.parent)
    target.mkdir()
    subprocess.run(["tar", "-x", "-C", target], input=archive, check=True)
    for name in ("tools", "configs"):
        (target / f"qd4v_{name}").symlink_to(name)
    return target


def seconds_of_calls(run: Path, images: list[Path], environment: dict[str, str]) -> list[float]:
    words = [sys.executable, "-c", _CALLS, str(run), *map(str, images)]
    with cold_cache():
        printed = subprocess.check_output(words, env={**os.environ, **environment}, cwd=run)
    return [float(x) for x in printed.split()[1:]]


def compared(now: float, before: float) -> dict[str, float]:
    return {"now": round(now, 3), "before": round(before, 3), "ratio": round(now / before, 2)}


def measure(args: argparse.Namespace, name: str, method: str, old: Path, folder: Path) -> Any:
    splits = {x: pairs_of(args.data, name, x) for x in ("train", "val", "test")}
    if args.images:
        train = splits["train"]
        splits = {"train": train[:: len(train) // args.images][: args.images]}
    _, classes, ignored = SETS[name]
    lay_out(splits, classes, folder / "data")
    sides = {folder / "now": {}, folder / "before": {"PYTHONPATH": str(old)}}
    words = ["train-seg", *METHODS[method], "--data", folder / "data", "--ignore-index", ignored]
    times = seconds_of([Command([*words, "--work-dir", run], own) for run, own in sides.items()])
    scores = [json.loads((run / "metrics.json").read_text())["fused"] for run in sides]
    found: dict[str, Any] = {"seconds": compared(*times), "mIoU": [round(x, 2) for x in scores]}
    if method == "default" and not args.images:
        images = [image.resolve() for image, _ in splits["test"][: 1 + _CALLED_IMAGES]]
        turns = [[seconds_of_calls(x, images, own) for x, own in sides.items()] for _ in range(2)]
        medians = [statistics.median(a + b) for a, b in zip(*turns, strict=True)]
        found["seconds of a call"] = compared(*medians)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="a commit or a tag")
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/, nyu/ and so on")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["camvid"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["default"])
    parser.add_argument("--images", type=int, help="take only this many, all of train")
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        old = check_out(args.revision, Path(scratch, "old"))
        for name in args.sets:
            for method in args.methods:
                found = measure(args, name, method, old, Path(scratch, f"{name}-{method}"))
                print(json.dumps({"set": name, "method": method, **found}), flush=True)


if __name__ == "__main__":
    main()
