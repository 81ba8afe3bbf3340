"""A detector's ONNX file against its run: AP by pycocotools, the size, and the time for an image.

The run is one that ``detectors.py`` has left. A small file is also run in OpenVINO.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectors import SETS, labels_of, pycocotools_scores
from machine import describe_machine
from PIL import Image

import qd4v
from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.accel.runtime import _openvino

Find = Callable[[Image.Image], Sequence[np.ndarray]]  # to boxes, scores and labels


def by_qd4v(path: Path) -> Find:
    model = qd4v.load(path, "cpu")

    def find(image: Image.Image) -> Sequence[np.ndarray]:
        result: Any = model(image)
        return result.boxes, result.scores, result.labels

    return find


def by_openvino(path: Path) -> Find:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = _openvino().Core().compile_model(path, "CPU", settings)

    def find(image: Image.Image) -> Sequence[np.ndarray]:
        outputs = compiled(np.array(image)[None])
        return [outputs[name] for name in ("boxes", "scores", "labels")]

    return find


def measure(find: Find, paths: Sequence[Path], labels: Any, classes: Sequence[str]) -> str:
    found, seconds = [], []
    for number, path in enumerate(paths):
        image, start = read_image(path), time.perf_counter()
        boxes, scores, names = (x.tolist() for x in find(image))
        seconds.append(time.perf_counter() - start)
        for (x0, y0, x1, y1), score, name in zip(boxes, scores, names, strict=True):
            box = [x0, y0, x1 - x0, y1 - y0]
            found.append({"image_id": number, "category_id": name, "bbox": box, "score": score})
    predicted = {
        "images": [{"id": i, "file_name": path.name} for i, path in enumerate(paths)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
        "annotations": found,
    }
    score = pycocotools_scores(labels, predicted, "bbox")[0]
    return f"{score:.2f} AP, {1000 * statistics.median(seconds):.0f} ms for an image"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path, help="the run's data set, such as DIR/aquarium")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="to score on")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    out = args.run.with_name("small.onnx" if args.small else "whole.onnx")
    qd4v.export(args.run, out=out, small=args.small, overwrite=True)
    paths, labels = labels_of(args.data, args.split, SETS[args.data.name][0])
    ways = {"The run": (by_qd4v, args.run), "ONNX Runtime": (by_qd4v, out)}
    if args.small:
        ways["OpenVINO"] = (by_openvino, out)
    classes = qd4v.load(out).classes
    print(f"{out.stat().st_size / 1e6:.0f} MB, on {describe_machine()}")
    for name, (opened, path) in ways.items():
        print(f"{name}: {measure(opened(path), paths, labels, classes)}", flush=True)


if __name__ == "__main__":
    main()
