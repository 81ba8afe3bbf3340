"""Peak memory and wall time of a command on CamVid, and on ten times as many images.

The larger set has ten copies of each image and mask, each shifted by one more pixel, because the
feature cache would recognise an exact copy and skip its pass. Linux only.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import cold_cache, describe_machine
from PIL import Image, ImageChops


def repeat(data: Path, every: int, times: int, target: Path) -> Path:
    for split in ("train", "val", "test"):
        for name in (split, f"{split}annot"):
            (target / name).mkdir(parents=True)
            for path in sorted((data / name).iterdir())[::every]:
                with Image.open(path) as image:
                    for copy in range(times):
                        shifted = ImageChops.offset(image, copy, 0)
                        shifted.save(target / name / f"{copy}_{path.name}", quality=95)
    return target


@cold_cache()
def measure(data: Path, backbone: str | None, run: Path) -> dict[str, float]:
    words = ["train-seg", "camvid_qd.py", "--data", data, "--backbone", backbone, "--work-dir", run]
    if backbone == "default":
        words = ["train-seg", "--data", data, "--work-dir", run, "--ignore-index", 11]
    words = words if backbone else ["check", data, "--out", run]
    command = [sys.executable, "-m", "qd4v_tools.cli", *map(str, words)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words[0]} failed on {data}")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CamVid, in SegNet's layout")
    parser.add_argument("--backbone", help="or `default`, to time train-seg; left out, time check")
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--every", type=int, default=1, help="start from every n-th image")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sets = [
            repeat(args.data, args.every, n, Path(scratch, name))
            for name, n in (("small", 1), ("large", args.times))
        ]
        small, large = (measure(data, args.backbone, Path(f"{data}-run")) for data in sets)
    result = {
        "machine": describe_machine(),
        "once": small,
        f"{args.times} times": large,
        "time_ratio": round(large["seconds"] / small["seconds"], 2),
        "memory_ratio": round(large["peak_gb"] / small["peak_gb"], 2),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
