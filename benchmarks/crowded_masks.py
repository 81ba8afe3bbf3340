"""The peak memory of predicting one crowded 4000x3000 image with masks, in Python and in ONNX.

The detector is the default one, trained briefly on generated darts, and the image is a mosaic of
those. Each prediction runs in a process of its own, under a limit on its address space.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from darts import write_darts
from PIL import Image

_SIZE, _TILE = (4000, 3000), 448


def prepare(folder: Path) -> dict[str, Any]:
    import qd4v

    if not (folder / "darts").is_dir():
        write_darts(folder / "darts", {"train": 6, "val": 2, "test": 2}, (_TILE, _TILE))
    if not (folder / "run" / "metrics.json").is_file():
        options = {"MODEL.MASK_ON": True, "SOLVER.MAX_ITER": 10, "QD4V.VIEWS": 1}
        qd4v.train_det(
            data=folder / "darts", work_dir=folder / "run", overwrite=True, cfg_options=options
        )
    qd4v.export(folder / "run", out=folder / "model.onnx", overwrite=True)
    tiles = sorted((folder / "darts" / "images" / "train").iterdir())
    mosaic = Image.new("RGB", _SIZE)
    corners = [(x, y) for x in range(0, _SIZE[0], _TILE) for y in range(0, _SIZE[1], _TILE)]
    for index, corner in enumerate(corners):
        mosaic.paste(Image.open(tiles[index % len(tiles)]), corner)
    mosaic.save(folder / "mosaic.png")
    return {}


def in_python(folder: Path) -> dict[str, Any]:
    import qd4v

    result = qd4v.load(folder / "run", "cpu")(folder / "mosaic.png")
    result.plot()
    pixels = sum(np.count_nonzero(mask) for mask in result.masks)
    return {"objects": len(result.boxes), "mask_pixels": int(pixels)}


def in_onnx(folder: Path) -> dict[str, Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    image = np.asarray(Image.open(folder / "mosaic.png"))
    names = [output.name for output in session.get_outputs()]
    found = dict(zip(names, session.run(None, {"picture": image[None]}), strict=True))
    pixels = 0
    for (x0, y0, x1, y1), mask in zip(found["boxes"].round(), found["box_masks"], strict=True):
        size = (max(1, int(x1 - x0)), max(1, int(y1 - y0)))
        stretched = Image.fromarray(mask).resize(size, Image.Resampling.BILINEAR)
        pixels += int(np.count_nonzero(np.asarray(stretched) > 127))
    return {"objects": len(found["boxes"]), "mask_pixels": int(pixels)}


STEPS = {"prepare": prepare, "python": in_python, "onnx": in_onnx}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/crowded-masks"))
    parser.add_argument("--limit", type=float, default=10, help="of the address space, in GB")
    parser.add_argument("--step", choices=STEPS, help="only this one, in this process")
    args = parser.parse_args()
    if args.step is None:
        for step in STEPS:
            subprocess.run([sys.executable, *sys.argv, "--step", step], check=True)
        return
    limit = int(args.limit * 1e9)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    start = time.perf_counter()
    result = STEPS[args.step](args.out)
    result["seconds"] = round(time.perf_counter() - start)
    result["peak_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
    print(json.dumps({args.step: result}), flush=True)


if __name__ == "__main__":
    main()
