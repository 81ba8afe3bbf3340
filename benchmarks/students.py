"""The default segmenter's small student, against its teacher.

It goes on from the runs that ``suite.py --methods default`` has left in --out, and from any student
that is there.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import suite
import torch
from machine import describe_machine, seconds
from PIL import Image

import qd4v
from qd4v_core.data.decoding.images import read_image
from qd4v_core.storage.ownership import write_text

_TIMED = 8


def score_of(run: Path) -> float:
    return json.loads((run / "metrics.json").read_text())["fused"]


def student(args: argparse.Namespace, name: str, cell: Path) -> Any:
    runs = {"teacher": cell / "run", "student": cell / "student"}
    if not (runs["student"] / "metrics.json").is_file():
        suite.qd4v("distill", runs["teacher"], "--work-dir", runs["student"], "--overwrite")
    result: dict[str, Any] = {key: score_of(run) for key, run in runs.items()}
    models, times = [qd4v.load(run, "cpu") for run in runs.values()], []
    for path in sorted((cell / "data/images/test").iterdir())[:_TIMED]:
        image = np.asarray(read_image(path))
        times.append([seconds(partial(model, image), torch.device("cpu")) for model in models])
    result["milliseconds"] = (1000 * np.median(times, axis=0)).tolist()
    speed = statistics.median(slow / fast for slow, fast in times)
    return {**result, "times_as_fast": speed}


def int8(folder: str, args: argparse.Namespace, name: str, cell: Path) -> Any:
    """What `export` reports of the held-out images, and both files' mIoU on the reported ones."""
    path = qd4v.export(cell / folder, out=cell / f"{folder}.onnx", int8=True, overwrite=True)
    session, pairs = onnxruntime.InferenceSession(path), suite.pairs_of(args.data, name, args.split)
    report = json.loads(session.get_modelmeta().custom_metadata_map["int8"])
    (masks := cell / f"{folder}-int8").mkdir(exist_ok=True)
    for image, _ in pairs:
        (mask,) = session.run(["mask"], {"picture": np.asarray(read_image(image))[None]})
        Image.fromarray(mask[0]).save(masks / f"{image.stem}.png")
    reported = {
        "torch": score_of(cell / folder),
        "int8": suite.miou(pairs, masks, suite.SETS[name][1]),
    }
    return {**report, "reported": reported}


PARTS = {
    "student": student,
    "student-int8": partial(int8, "student"),
    "teacher-int8": partial(int8, "run"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/, dubai/ and so on")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--sets", nargs="+", choices=suite.SETS, default=list(suite.SETS))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    for name, part in ((x, y) for x in args.sets for y in args.only):
        cell = args.out.resolve() / f"{args.split}-{suite.ALL}" / f"{name}-default-all"
        if not (path := cell / f"{part}.json").is_file():
            result = PARTS[part](args, name, cell)  # type: ignore[operator]
            write_text(path, json.dumps({**result, "machine": describe_machine()}))
        print(name, part, path.read_text(), flush=True)


if __name__ == "__main__":
    main()
