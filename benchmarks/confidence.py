"""For each class, the mean confidence of the pixels that a segmenter gives it, and the fraction of
those that are right.

    python benchmarks/confidence.py RUN --split test
"""

import argparse
import json
from pathlib import Path

import numpy as np

import qd4v
from qd4v_dense.data.masks.files import IGNORE
from qd4v_dense.pixels.task.data import open_data
from qd4v_dense.pixels.task.store import load_segmenter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    segmenter, model = load_segmenter(args.run), qd4v.load(args.run)
    totals = np.zeros((3, len(model.classes)))
    for pair in open_data(segmenter.cfg["dataset"]).splits[args.split]:
        result, truth = model(pair.image), segmenter.labels.read(pair)
        labelled = truth != IGNORE
        called = result.mask[labelled]
        weights = (None, result.confidence[labelled], called == truth[labelled])
        totals += [np.bincount(called, own, len(model.classes)) for own in weights]

    gaps = []
    for name, (pixels, confidence, right) in zip(model.classes, totals.T, strict=True):
        if pixels:
            line = {"confidence": round(confidence / pixels, 3), "right": round(right / pixels, 3)}
            print(json.dumps({"class": name, "pixels": int(pixels), **line}))
            gaps.append(abs(confidence - right) / pixels)
    print(json.dumps({"mean gap": round(float(np.mean(gaps)), 3)}))


if __name__ == "__main__":
    main()
