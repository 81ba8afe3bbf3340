"""Scores a finished segmenter on a mosaic of its images, and on the same images one by one.

    python benchmarks/mosaics.py RUN --split test

The mosaic is predicted by ``qd4v predict``, and by the exported file in ONNX Runtime.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

import qd4v
from qd4v_dense.pixels.scores import summarise, tally
from qd4v_dense.pixels.task.data import open_data
from qd4v_dense.pixels.task.store import load_segmenter


def mosaic(tiles: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Rows of tiles, until each has been used. A row is cut to its lowest tile, and to `width`."""
    rows, used = [], 0
    while used < len(tiles):
        row: list[np.ndarray] = []
        while sum(tile.shape[1] for tile in row) < width:
            row.append(tiles[used % len(tiles)])
            used += 1
        height = min(map(len, row))
        rows.append(np.concatenate([tile[:height] for tile in row], axis=1)[:, :width])
    return np.concatenate(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--width", type=int, default=4000)
    args = parser.parse_args()
    segmenter, model = load_segmenter(args.run), qd4v.load(args.run)
    pairs = open_data(segmenter.cfg["dataset"]).splits[args.split]
    results = model([pair.image for pair in pairs])
    image = mosaic([np.asarray(result.image) for result in results], args.width)
    truth = mosaic([segmenter.labels.read(pair) for pair in pairs], args.width)
    masks = {"tiles": mosaic([result.mask for result in results], args.width)}
    seconds = {}

    with tempfile.TemporaryDirectory() as scratch:
        Image.fromarray(image).save(path := Path(scratch, "mosaic.png"))
        start = time.perf_counter()
        (written,) = qd4v.predict(args.run, path, out=Path(scratch, "out"))
        seconds["predict"] = time.perf_counter() - start
        masks["predict"] = np.asarray(Image.open(written))
        exported = qd4v.export(args.run, out=Path(scratch, "model.onnx"))
        session = onnxruntime.InferenceSession(str(exported))
    start = time.perf_counter()
    masks["onnx"] = session.run(["mask"], {"picture": image[None]})[0][0]
    seconds["onnx"] = time.perf_counter() - start

    for name, mask in masks.items():
        scores = summarise(tally(torch.tensor(mask), torch.tensor(truth), len(model.classes)))
        line = {"by": name, "size": image.shape[1::-1], "seconds": seconds.get(name)}
        print(json.dumps({**line, "mIoU": scores["mIoU"], "IoU": scores["IoU"]}))


if __name__ == "__main__":
    main()
