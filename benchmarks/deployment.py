"""How well a run's ONNX file agrees with torch, and what a 6000x4000 image costs to predict."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from machine import describe_machine
from PIL import Image

from qd4v_dense.seg.commands.prediction import Predictor
from qd4v_dense.seg.store import load_segmenter
from qd4v_pretrain.core.progress import progress
from qd4v_pretrain.data.decoding.images import read_image
from qd4v_pretrain.data.finding.files import find_images
from qd4v_tools.export import export

LARGE = (6000, 4000)


def agreement(run: Path, paths: list[Path], scratch: Path) -> dict[str, float]:
    """The percentage of pixels, at the images' own size and at one that fits no stride."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs in turn
    session = onnxruntime.InferenceSession(str(export(run, out=scratch / "model.onnx")), options)
    predictor, found = Predictor(load_segmenter(run)), {}
    predictor.model.backbone.amp = False
    for size in (read_image(paths[0]).size, (333, 251)):
        same = []
        for path in progress(paths, "Comparing"):
            image = read_image(path).resize(size)
            image.save(scratch / "image.bmp")
            (mask,) = session.run(["mask"], {"picture": np.asarray(image)[None]})
            same.append((mask[0] == predictor(scratch / "image.bmp")).mean())
        found[f"{size[0]}x{size[1]}"] = round(100 * float(np.mean(same)), 5)
    return found


def large_image(run: Path, paths: list[Path], scratch: Path) -> dict[str, float]:
    """A mosaic of the images, through the command."""
    mosaic, (width, height) = Image.new("RGB", LARGE), read_image(paths[0]).size
    corners = [(x, y) for y in range(0, LARGE[1], height) for x in range(0, LARGE[0], width)]
    for index, corner in enumerate(corners):
        mosaic.paste(read_image(paths[index % len(paths)]), corner)
    mosaic.save(scratch / "large.jpg", quality=95)
    words = ["predict", run, scratch / "large.jpg", "--out", scratch / "out", "--device", "cpu"]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "qd4v_tools.cli", *map(str, words)], stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status or Image.open(scratch / "out" / "large.png").size != LARGE:
        raise SystemExit("The prediction failed.")
    seconds = round(time.perf_counter() - start)
    return {"seconds": seconds, "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path, help="a folder of images of one size")
    parser.add_argument("--every", type=int, default=1, help="compare every n-th image")
    args = parser.parse_args()
    paths = find_images(args.images)
    with tempfile.TemporaryDirectory() as scratch:
        result = {
            "machine": describe_machine(),
            # First, since a child's peak starts from its parent's size.
            "6000x4000": large_image(args.run, paths, Path(scratch)),
            "pictures": len(paths[:: args.every]),
            "agreement": agreement(args.run, paths[:: args.every], Path(scratch)),
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
