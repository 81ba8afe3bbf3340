"""Spoils the labels of a tenth of a set's images, and counts those in `qd4v audit`'s top 15%."""

import argparse
import shutil
from collections.abc import Mapping
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from few_labels import every_pair, kept, parser_for, print_table, spaced
from PIL import Image
from spoiling import IGNORED, KNOWN, OF_BOXES, OF_MASKS, Way
from suite import SETS

import qd4v
from qd4v_dense.data.boxes.data import check_boxes, read_boxes


def masks_of(root: Path, name: str, most: int) -> dict[Path, np.ndarray]:
    masks = {x: np.asarray(Image.open(mask)) for x, mask in spaced(every_pair(root, name), most)}
    return {x: np.where(mask == SETS[name][2], IGNORED, mask) for x, mask in masks.items()}


def boxes_of(root: Path, name: str, most: int) -> dict[Path, np.ndarray]:
    data, found = read_boxes(root / name), {}
    for truth in check_boxes({"all": spaced(data.items, most)}, data.class_names()).truths["all"]:
        start, end = (truth.boxes[:, side] / truth.size for side in (slice(2), slice(2, 4)))
        found[truth.image] = np.c_[truth.classes, (start + end) / 2, end - start]
    return found


def spoil(labels: dict[Path, np.ndarray], ways: Mapping[str, Way], seed: int) -> dict[Path, str]:
    """In place. Gives the way in which each was spoilt."""
    chance, spoilt = np.random.default_rng(seed), {}
    images = [image for image, own in labels.items() if own.size]
    order = [images[index] for index in chance.permutation(len(images))]
    for image, other, way in zip(
        order[: len(labels) // 10], order[::-1], cycle(ways), strict=False
    ):
        labels[image], spoilt[image] = ways[way](labels[image], labels[other], chance), way
    return spoilt


def write(labels: Mapping[Path, np.ndarray], of_masks: bool, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for inner in ("images", "labels"):
        (folder / inner).mkdir(parents=True)
    for image, own in labels.items():
        (folder / "images" / image.name).symlink_to(image.resolve())
        if of_masks:
            Image.fromarray(own.astype(np.uint8)).save(folder / "labels" / f"{image.stem}.png")
        else:
            start, end = ((own[:, 1:3] + x * own[:, 3:]).clip(0, 1) for x in (-0.5, 0.5))
            rows = np.c_[own[:, 0], (start + end) / 2, end - start]
            np.savetxt(folder / "labels" / f"{image.stem}.txt", rows, "%d %f %f %f %f")
    count = max(
        int((x[x != IGNORED] if of_masks else x[:, 0]).max(initial=0)) for x in labels.values()
    )
    (folder / "classes.txt").write_text("".join(f"class {i}\n" for i in range(count + 1)))


def one_set(args: argparse.Namespace, name: str, cell: Path) -> dict[str, Any]:
    labels = (masks_of if name in SETS else boxes_of)(args.data, name, args.images)
    ways = OF_MASKS if name in SETS else OF_BOXES
    ways = {key: way for key, way in ways.items() if key in KNOWN or not args.known}
    spoilt = spoil(labels, ways, args.seed)
    write(labels, name in SETS, cell / "data")
    rows = qd4v.audit(data=cell / "data", work_dir=cell / "audit", preset=args.preset)
    ranks = {Path(row["file_name"]).name: rank for rank, row in enumerate(rows, 1)}
    return {"images": len(rows), "ranks": [[way, ranks[x.name]] for x, way in spoilt.items()]}


def main() -> None:
    parser = parser_for(__doc__, "spoilt-labels", ("nyu", "bccd", "aquarium"))
    parser.add_argument("--images", type=int, default=100, help="the most of a set")
    parser.add_argument("--known", action="store_true", help="only the ways it was designed with")
    parser.add_argument("--preset")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rows: list[list[Any]] = [["", "Images", "Spoilt", "In the top 15%", "Missed, with their ranks"]]
    for name in args.sets:
        cell = args.out / f"{name}-{args.seed}"
        result = kept(cell, partial(one_set, args, name, cell))
        images, ranks = result["images"], result["ranks"]
        missed = [f"{way} ({rank})" for way, rank in ranks if rank > 0.15 * images]
        rows.append([name, images, len(ranks), len(ranks) - len(missed), ", ".join(missed)])
    print_table(rows)


if __name__ == "__main__":
    main()
