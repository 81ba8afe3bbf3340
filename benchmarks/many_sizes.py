"""The peak memory of the default ``train-seg``, and of ``predict``, if no two images have one size.

The images are crops of CamVid's frames. A runtime prepares kernels for each new size. Linux only.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from machine import describe_machine
from PIL import Image
from suite import SETS, pairs_of, qd4v


def write_crops(data: Path, count: int, target: Path) -> None:
    sizes = list(itertools.product(range(240, 481), range(180, 361)))
    drawn = iter(random.Random(0).sample(sizes, count))
    for split, number in (("train", count - count // 5), ("test", count // 5)):
        for pair in pairs_of(data, "camvid", split)[:number]:
            box = (0, 0, *next(drawn))
            for kind, path in zip(("images", "masks"), pair, strict=True):
                (target / kind / split).mkdir(parents=True, exist_ok=True)
                Image.open(path).crop(box).save(target / kind / split / f"{path.stem}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/")
    parser.add_argument("--images", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, run, masks = (Path(scratch, name) for name in ("data", "run", "masks"))
        write_crops(args.data, args.images, data)
        flags = ["--data", data, "--work-dir", run, "--ignore-index", SETS["camvid"][2]]
        found = {
            "train-seg": qd4v("train-seg", *flags, "--no-whole-scenes"),
            "predict": qd4v("predict", run, data / "images", "--out", masks),
        }
    print(json.dumps({"machine": describe_machine(), **found}, indent=2))


if __name__ == "__main__":
    main()
