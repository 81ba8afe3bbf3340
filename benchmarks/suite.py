"""The default segmenter on five domains, against a linear probe on DINOv2's last block.

Each run's result is kept in --out as it finishes, so the same command goes on where it stopped.
The scores are recomputed from the masks that ``qd4v predict`` writes.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from machine import cold_cache, describe_machine
from PIL import Image

from qd4v_core.data.unlabelled import evenly_spaced
from qd4v_core.models.defaults import DINOV2, FAMILIES, RESNET
from qd4v_core.storage.ownership import write_text
from qd4v_dense.pixels.preferences import USUAL

# Each set's folders of images and of masks, its classes, and the mask value that it ignores.
_USUAL = ("images/{}", "masks/{}")
SETS = {
    "camvid": (("{}", "{}annot"), 11, 11),
    "dubai": (_USUAL, 5, 255),
    "chase": (_USUAL, 2, 255),
    "cracks": (_USUAL, 2, 255),
    "nyu": (_USUAL, 13, 255),
}
METHODS = {
    "default": [],
    "resnet18": ["folder_qd.py", "--backbone", RESNET],
    "probe": [
        *("folder_qd.py", "--backbone", DINOV2),
        *("--cfg-options", "model.decode_head.in_index=[3]"),
    ],
    "fast": ["--preset", "fast"],
    "best": ["--preset", "best"],
    "unlabelled": [],
    "any-colour": ["--invariant-to", "colour"],
    "no-views": ["--cfg-options", "train_cfg.views=0"],
    "fixed-views": ["--cfg-options", *(f"train_cfg.{x}={x in USUAL}" for x in FAMILIES)],
}
ALL = 10**6  # more images than any set has
Pairs = list[tuple[Path, Path]]


def pairs_of(root: Path, name: str, split: str) -> Pairs:
    images, masks = (root / name / folder.format(split) for folder in SETS[name][0])
    return [(image, masks / f"{image.stem}.png") for image in sorted(images.iterdir())]


def read_pair(pair: tuple[Path, Path], classes: int) -> tuple[np.ndarray, np.ndarray]:
    """RGB, and a mask in which 255 is ignored."""
    image, mask = np.array(Image.open(pair[0]).convert("RGB")), np.array(Image.open(pair[1]))
    return image, np.where(mask < classes, mask, 255).astype(np.uint8)


def lay_out(splits: dict[str, Pairs], classes: int, target: Path) -> None:
    """Links, so that a run can find no image but those that it is meant to."""
    shutil.rmtree(target, ignore_errors=True)
    for split, pairs in splits.items():
        for folder, paths in zip(("images", "masks"), zip(*pairs, strict=True), strict=True):
            (target / folder / split).mkdir(parents=True)
            for path in paths:
                (target / folder / split / path.name).symlink_to(path.resolve())
    (target / "classes.txt").write_text("".join(f"class {i}\n" for i in range(classes)))


@cold_cache()
def qd4v(*words: object) -> dict[str, float]:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "qd4v", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"qd4v {' '.join(map(str, words))} failed.")
    return {"seconds": time.perf_counter() - start, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def miou(pairs: Pairs, predicted: Path, classes: int) -> float:
    files = ((mask, predicted / f"{image.stem}.png") for image, mask in pairs)
    return miou_of(([np.asarray(Image.open(x)) for x in both] for both in files), classes)


def miou_of(masks: Iterable[Sequence[np.ndarray]], classes: int) -> float:
    """Of each image's true mask and its predicted one."""
    confusion = np.zeros((classes, classes), np.int64)
    for truth, guess in masks:
        np.add.at(confusion, (truth[truth < classes], guess[truth < classes]), 1)
    tp, true = confusion.diagonal(), confusion.sum(axis=1)
    return float(100 * (tp[true > 0] / (true + confusion.sum(axis=0) - tp)[true > 0]).mean())


def write_recoloured(images: Sequence[Path], folder: Path) -> Path:
    """With the hue turned by a third of its circle."""
    folder.mkdir(exist_ok=True)
    for path in images:
        hue, *others = Image.open(path).convert("HSV").split()
        turned = Image.merge("HSV", (hue.point(lambda x: (x + 85) % 256), *others))
        turned.convert("RGB").save(folder / f"{path.stem}.png")
    return folder


def cell_of(args: argparse.Namespace, name: str, method: str, draw: int) -> Path:
    """The folder for one run, its data and its result."""
    kind = f"{args.labelled}-labelled-{draw}" if args.labelled else "all"
    return args.out / f"{args.split}-{args.most_scored}" / f"{name}-{method}-{kind}"


def run_one(args: argparse.Namespace, name: str, method: str, draw: int, cell: Path) -> Any:
    splits = {x: pairs_of(args.data, name, x) for x in ("train", "val", "test")}
    if args.split == "val":
        splits = {"train": splits["train"], "test": splits["val"]}
    others = []
    if args.labelled:
        drawn = sorted(random.Random(draw).sample(splits["train"], args.labelled))
        others = [pair[0] for pair in splits["train"] if pair not in drawn]
        splits = {"train": drawn, "test": splits["test"]}
    splits["test"] = splits["test"][:: -(-len(splits["test"]) // args.most_scored)]
    _, classes, ignored = SETS[name]
    data, run, masks = (cell / x for x in ("data", "run", "masks"))
    lay_out(splits, classes, data)
    for image in evenly_spaced(others, args.most_unlabelled) if method == "unlabelled" else ():
        (data / "unlabelled").mkdir(exist_ok=True)
        (data / "unlabelled" / image.name).symlink_to(image.resolve())
    flags = ["--data", data, "--work-dir", run, "--ignore-index", ignored, "--overwrite"]
    if args.labelled:  # so that every draw holds out the same number of images
        flags += ["--cfg-options", "dataset.split_by=shuffle"]
    result: dict[str, Any] = qd4v("train-seg", *METHODS[method], *flags, "--device", args.device)
    metrics = json.loads((run / "metrics.json").read_text())
    result.update({key: metrics[key] for key in ("fused", "sources", "weights", "pruned")})
    result["branches"] = [*metrics["members"], metrics["baseline"]]
    result["gain"] = metrics["fused"] - result["branches"][np.argmax(metrics["weights"])]
    result["mIoU"] = metrics["fused"]
    if method == "default" and not args.labelled:
        shutil.rmtree(masks, ignore_errors=True)
        qd4v("predict", run, data / "images/test", "--out", masks, "--device", args.device)
        result["mIoU"] = miou(splits["test"], masks, classes)
    if args.recolour:
        shutil.rmtree(masks, ignore_errors=True)
        images = write_recoloured([image for image, _ in splits["test"]], cell / "recoloured")
        qd4v("predict", run, images, "--out", masks, "--device", args.device)
        result["recoloured"] = miou(splits["test"], masks, classes)
    return {**result, "scored": len(splits["test"]), "machine": describe_machine()}


def table(results: dict[tuple[str, str], list[Any]], sets: Sequence[str]) -> str:
    def means(method: str, key: str) -> list[float]:
        return [statistics.mean(x[key] for x in results[name, method]) for name in sets]

    methods, rows = list(dict.fromkeys(method for _, method in results)), {}
    for method in methods:
        rows[f"mIoU: {method}"] = means(method, "mIoU")
        if all("recoloured" in x for name in sets for x in results[name, method]):
            rows[f"mIoU on recoloured images: {method}"] = means(method, "recoloured")
    for method in (x for x in methods if x in ("default", "best")):
        rows[f"Gain of the fusion on its heaviest member: {method}"] = means(method, "gain")
    for method in (x for x in methods if x != "resnet18" and "resnet18" in methods):
        pairs = zip(means(method, "seconds"), means("resnet18", "seconds"), strict=True)
        rows[f"Time over resnet18's: {method}"] = [own / peer for own, peer in pairs]
    for key, title in (("seconds", "Seconds"), ("peak_gb", "Peak GB")):
        rows[f"{title}: {methods[0]}"] = means(methods[0], key)
    lines = [["", *sets, "Mean"], ["---"] * (len(sets) + 2)]
    lines += [[x, *(f"{y:.1f}" for y in (*own, statistics.mean(own)))] for x, own in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/, dubai/ and so on")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--split", choices=("val", "test"), default="val", help="to score on")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    parser.add_argument("--labelled", type=int, help="learn from this many images of train alone")
    parser.add_argument("--draws", type=int, default=3, help="of those images")
    parser.add_argument("--most-scored", type=int, default=ALL, help="evenly spaced images")
    parser.add_argument("--most-unlabelled", type=int, default=ALL, help="of train's other images")
    parser.add_argument("--recolour", action="store_true", help="also score with the hue turned")
    parser.add_argument("--device", default="auto")
    args, results = parser.parse_args(argv), dict[tuple[str, str], list[Any]]()
    for draw in range(args.draws if args.labelled else 1):
        for name, method in ((x, y) for x in args.sets for y in args.methods):
            cell = cell_of(args, name, method, draw)
            if not (path := cell / "result.json").is_file():
                write_text(path, json.dumps(run_one(args, name, method, draw, cell), indent=2))
            results.setdefault((name, method), []).append(json.loads(path.read_text()))
    print(table(results, args.sets))


if __name__ == "__main__":
    main()
