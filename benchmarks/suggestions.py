"""The images that ``qd4v suggest`` chooses, against a random choice.

It adds 15 images to 5 that are labelled, or with --first chooses the first 5, with no run.
"""

import argparse
import random
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from few_labels import kept, parser_for, print_table, spaced, train
from suite import SETS, lay_out, pairs_of

import qd4v
from qd4v_core.models.defaults import DINOV2, RESNET

_FIRST, _MORE = 5, 15
_MOST_OFFERED, _MOST_SCORED = 80, 30
# Two light members, which take about a third of the default's time.
_FLAGS: dict[str, Any] = {
    "backbone": [f"{DINOV2}@0.8", RESNET],
    "preset": "fast",
    "cfg_options": {"train_cfg.max_locations": 50_000, "train_cfg.learning_curve": False},
}


def one_draw(args: argparse.Namespace, name: str, draw: int, cell: Path) -> dict[str, float]:
    pool, chance = spaced(pairs_of(args.data, name, "train"), _MOST_OFFERED), random.Random(draw)
    scored = spaced(pairs_of(args.data, name, args.split), _MOST_SCORED)
    first = chance.sample(pool, _FIRST)
    others = [pair for pair in pool if pair not in first]
    run, count = cell / "run", _MORE
    if args.first:  # one pool always gives one choice, so each draw has its own
        first, others, count = [], sorted(chance.sample(pool, 2 * len(pool) // 3)), _FIRST
    else:
        train(name, {"train": first, "test": scored[:1]}, cell, **_FLAGS)
    lay_out({"train": others}, SETS[name][1], cell / "pool")
    images = cell / "pool/images/train"
    rows = qd4v.suggest(None if args.first else run, images, count=count, out=cell / "next")
    names = {row["file_name"] for row in rows}
    ways = {
        "suggested": [pair for pair in others if pair[0].name in names],
        "random": chance.sample(others, count),
    }
    result = {
        way: train(name, {"train": first + more, "test": scored}, cell, **_FLAGS)["fused"]
        for way, more in ways.items()
    }
    (run / "model.safetensors").unlink()
    return result


def main() -> None:
    parser = parser_for(__doc__, "suggestions", ("dubai", "nyu", "camvid"))
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--split", choices=("val", "test"), default="val", help="to score on")
    parser.add_argument("--first", action="store_true", help="choose the first images")
    args, results = parser.parse_args(), {}
    kind = args.split + "-first" * args.first
    for name in args.sets:
        cells = ((x, args.out / f"{kind}-{name}-{x}") for x in range(args.draws))
        results[name] = [kept(cell, partial(one_draw, args, name, x, cell)) for x, cell in cells]
    results["All"] = [x for own in results.values() for x in own]
    rows: list[list[Any]] = [["", "Random", "Suggested", "Gain", "Its standard error", "Wins"]]
    for name, own in results.items():
        gains = [x["suggested"] - x["random"] for x in own]
        scores = (mean(x[way] for x in own) for way in ("random", "suggested"))
        error, wins = stdev(gains) / len(own) ** 0.5, sum(gain > 0 for gain in gains)
        rows.append([name, *scores, mean(gains), error, f"{wins} of {len(own)}"])
    print_table(rows)


if __name__ == "__main__":
    main()
