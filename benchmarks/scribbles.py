"""The default segmenter from generated scribbles on 2% of the pixels, and from whole masks.

Train and val are scribbled. Both runs are scored on whole masks.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from few_labels import kept, parser_for, print_table, spaced, train
from PIL import Image, ImageDraw
from scipy import ndimage
from suite import SETS, pairs_of

_FRACTION, _WIDTH, _LENGTH = 0.02, 3, 0.1  # of the pixels; pixels; of the longer side


def scribble(mask: np.ndarray, ignored: int, chance: np.random.Generator) -> np.ndarray:
    """Straight strokes that stay inside a region. Its chance follows the root of its area."""
    regions = np.zeros(mask.shape, int)
    for value in np.setdiff1d(mask, ignored):
        inner, whole = ndimage.binary_erosion(mask == value, iterations=2), mask == value
        own, _ = ndimage.label(inner if 4 * inner.sum() > whole.sum() else whole, np.ones((3, 3)))
        regions = np.where(own > 0, own + regions.max(), regions)
    roots, drawn = np.sqrt(np.bincount(regions.ravel())[1:]), np.zeros(mask.shape, bool)
    for _ in range(2000 * bool(len(roots))):
        inside = regions == 1 + chance.choice(len(roots), p=roots / roots.sum())
        centre, angle = np.flip(chance.choice(np.argwhere(inside))), chance.uniform(0, np.pi)
        reach = _LENGTH / 2 * max(mask.shape) * np.array([np.cos(angle), np.sin(angle)])
        stroke = Image.new("1", mask.shape[::-1])
        ImageDraw.Draw(stroke).line([*(centre - reach), *(centre + reach)], 1, _WIDTH)
        if (more := drawn | (np.asarray(stroke) & inside)).mean() > _FRACTION:
            break
        drawn = more
    return np.where(drawn, mask, ignored).astype(np.uint8)


def one_set(args: argparse.Namespace, name: str, cell: Path) -> dict[str, float]:
    sizes = {"train": args.images, "val": args.images // 4, "test": args.images // 2}
    splits = {x: spaced(pairs_of(args.data, name, x), most) for x, most in sizes.items()}
    if args.split == "val":
        splits = {"train": splits["train"], "test": splits["val"]}
    chance, sparse, fractions = np.random.default_rng(0), dict(splits), []
    (cell / "scribbles").mkdir(exist_ok=True)
    for split in list(splits)[:-1]:
        sparse[split] = [(x, cell / "scribbles" / mask.name) for x, mask in splits[split]]
        for _, mask in splits[split]:
            own = scribble(np.asarray(Image.open(mask)), SETS[name][2], chance)
            Image.fromarray(own).save(cell / "scribbles" / mask.name)
            fractions.append(float((own != SETS[name][2]).mean()))
    each = {"whole": splits, "scribbles": sparse}
    scores = {k: train(name, x, cell, preset=args.preset)["fused"] for k, x in each.items()}
    return {**scores, "labelled": 100 * float(np.mean(fractions))}


def main() -> None:
    parser = parser_for(__doc__, "scribbles", ("dubai", "nyu", "cracks"))
    parser.add_argument("--images", type=int, default=48, help="the most of train")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="to score on")
    parser.add_argument("--preset", default="default")
    args = parser.parse_args()
    rows: list[list[Any]] = [["", "Pixels labelled, %", "Whole masks", "Scribbles", "Ratio, %"]]
    for name in args.sets:
        cell = args.out / f"{args.split}-{args.preset}-{name}"
        own = kept(cell, partial(one_set, args, name, cell))
        ratio = 100 * own["scribbles"] / own["whole"]
        rows.append([name, own["labelled"], own["whole"], own["scribbles"], ratio])
    print_table(rows)


if __name__ == "__main__":
    main()
