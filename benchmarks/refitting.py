"""Times whole commands: five folds against one run on 20 images, and a run on 105 images against
the run on 100 that came before it. All but that last start with an empty feature cache.
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from few_labels import every_pair, kept, parser_for, print_table, spaced
from machine import cold_cache, describe_machine
from spoilt_labels import boxes_of, write
from suite import SETS, lay_out


def seconds(args: argparse.Namespace, name: str, count: int, cell: Path, *more: str) -> float:
    data, chosen = cell / "data", [x for x in range(105) if count > 100 or x % 21]
    if name in SETS:
        pairs = spaced(every_pair(args.data, name), 105)
        lay_out(
            {"train": spaced([pairs[x] for x in chosen if x < len(pairs)], count)},
            SETS[name][1],
            data,
        )
        words = ["train-seg", "--ignore-index", str(SETS[name][2])]
    else:
        boxes = list(boxes_of(args.data, name, 105).items())
        write(dict(spaced([boxes[x] for x in chosen], count)), False, data)
        words = ["train-det"]
    flags = ["--data", str(data), "--work-dir", str(cell / "run"), "--preset", args.preset]
    start = time.perf_counter()
    command = [sys.executable, "-m", "qd4v", *words, *flags, "--overwrite", *more]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def folds(args: argparse.Namespace, name: str, cell: Path) -> list[float]:
    timed = cold_cache()(partial(seconds, args, name, 20, cell))
    return [timed("--folds", "0"), timed("--folds", "5")]


@cold_cache()
def growing(args: argparse.Namespace, name: str, cell: Path) -> list[float]:
    return [seconds(args, name, count, cell, "--folds", "0") for count in (100, 105)]


def main() -> None:
    parser, trials = parser_for(__doc__, "refitting", ["nyu"]), {"folds": folds, "growing": growing}
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--preset", default="default")
    args = parser.parse_args()
    rows: list[list[Any]] = [["", "First run, seconds", "Second run, seconds", "Ratio"]]
    for name, trial in ((x, y) for x in args.sets for y in args.trials):
        cell = args.out / f"{name}-{args.preset}-{trial}"
        first, second = kept(cell, partial(trials[trial], args, name, cell))
        rows.append([f"{name}, {trial}", first, second, f"{second / first:.2f}"])
    print(describe_machine())
    print_table(rows)


if __name__ == "__main__":
    main()
