"""Each command's seconds and peak memory, from its first import, on a small and a large input.

No default was chosen on these inputs: nuclei as a segmenter's data, and ImageNet's photographs as a
readout's. Each command starts with an empty feature cache. Linux only.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from machine import describe_machine
from suite import qd4v

# Later commands read what earlier ones wrote.
COMMANDS = {
    "--help": "--help",
    "check": "check {nuclei} --out {out}/check",
    "train-seg": "train-seg --data {nuclei} --work-dir {out}/seg --folds 0",
    "evaluate": "evaluate {out}/seg",
    "predict": "predict {out}/seg {nuclei}/images/test --out {out}/masks",
    "suggest": "suggest {out}/seg {pool} --count 1 --out {out}/next",
    "prune": "prune {out}/seg --keep 1 --work-dir {out}/pruned",
    "export": "export {out}/seg --out {out}/seg.onnx",
    "predict, ONNX": "predict {out}/seg.onnx {nuclei}/images/test --out {out}/onnx-masks",
    "compare": "compare whole={out}/seg pruned={out}/pruned --out {out}/compared",
    "distill, 50 steps": "distill {out}/seg --work-dir {out}/student --steps 50",
    "audit": "audit --data {nuclei} --task segmentation --preset fast --work-dir {out}/audit",
    "train-det, fast": "train-det --data {nuclei} --preset fast --folds 0 --work-dir {out}/det",
    "predict, boxes": "predict {out}/det {nuclei}/images/test --out {out}/boxes",
    "linear-eval": "linear-eval --data {photos} --work-dir {out}/classes",
    "few-shot": "few-shot --data {photos} --shots 1 --work-dir {out}/episodes",
    "invariance": "invariance --data {photos} --backbone resnet18.a1_in1k --work-dir {out}/views",
    "pretrain, 20 steps": (
        "pretrain --data {photos} --backbone resnet18.a1_in1k --work-dir {out}/qd "
        "--cfg-options steps=20"
    ),
    "convert": "convert {out}/qd --member 0 --out {out}/member.safetensors",
}
# The nuclei's images in train, and the photographs' classes, each of which has six.
SIZES = {"small": (9, 6), "large": (120, 100)}


def lay_out_nuclei(source: Path, target: Path, count: int) -> None:
    (target / "annotations").mkdir(parents=True)
    for split, number in (("train", count), ("val", count // 3), ("test", count // 3)):
        name = f"annotations/instances_{split}.json"
        coco = json.loads((source / name).read_text())
        coco["images"] = coco["images"][:number]
        kept = {image["id"] for image in coco["images"]}
        coco["annotations"] = [x for x in coco["annotations"] if x["image_id"] in kept]
        (target / name).write_text(json.dumps(coco))
        (target / "images" / split).mkdir(parents=True)
        for image in coco["images"]:
            path = Path("images", split, Path(image["file_name"]).name)
            shutil.copyfile(source / path, target / path)


def lay_out_photos(source: Path, target: Path, classes: int) -> None:
    folders = [x for x in sorted(source.iterdir()) if len(list(x.iterdir())) == 6][:classes]
    for folder in folders:
        for number, path in enumerate(sorted(folder.iterdir())):
            own = target / ("train" if number < 4 else "test") / folder.name
            own.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, own / path.name)


def lay_out_pool(source: Path, target: Path, count: int) -> None:
    """The last images, which are in no run's data."""
    target.mkdir()
    for path in sorted(source.iterdir())[-count:]:
        shutil.copyfile(path, target / path.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds nuclei/ and imagenet-mini/")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--skip", nargs="+", choices=COMMANDS, default=[], metavar="COMMAND")
    args = parser.parse_args()
    print(describe_machine())
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {name: Path(scratch, name) for name in ("nuclei", "photos", "pool", "out")}
            images, classes = SIZES[size]
            lay_out_nuclei(args.data / "nuclei", folders["nuclei"], images)
            lay_out_photos(args.data / "imagenet-mini/train", folders["photos"], classes)
            lay_out_pool(args.data / "nuclei/images/train", folders["pool"], images // 3)
            for name in (x for x in COMMANDS if x not in args.skip):
                found = qd4v(*(word.format(**folders) for word in COMMANDS[name].split()))
                rounded = {key: round(x, 1) for key, x in found.items()}
                print(json.dumps({"input": size, "command": name, **rounded}), flush=True)


if __name__ == "__main__":
    main()
