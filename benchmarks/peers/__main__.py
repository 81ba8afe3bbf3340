"""Measures score against time for our presets and their peers, and writes the plot and the table.

Each point is kept in --results as it finishes, so the same command goes on where it stopped.
"""

import argparse
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1]
sys.path[0] = str(BENCHMARKS)

from pages import write_between_markers  # noqa: E402

from peers import curves, plan  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks/peers", description=__doc__)
    parser.add_argument("--data", type=Path, help="holds the data sets; without it, only draw")
    parser.add_argument("--sets", nargs="+", choices=plan.TASKS, default=list(plan.TASKS))
    methods = ["fast", "best", *plan.SEGMENTATION.peers, *plan.DETECTION.peers]
    parser.add_argument("--skip", nargs="+", choices=methods, default=[])
    parser.add_argument("--try-lr", nargs="+", type=float, help="only score the peers on val")
    parser.add_argument("--seconds", type=float, default=60, help="for each of those trials")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"), help="for our runs")
    parser.add_argument("--results", type=Path, default=BENCHMARKS / "results" / "peers")
    parser.add_argument("--page", type=Path, default=BENCHMARKS.parent / "docs" / "results.md")
    args = parser.parse_args()
    for name in args.sets if args.data else ():
        (plan.try_rates if args.try_lr else plan.measure_set)(args, name)
    if args.try_lr:
        return
    if not (results := curves.read_results(args.results)):
        parser.error(f"{args.results} holds no results. Pass --data.")
    curves.draw(results, args.page.parent / "figures" / "peers.png")
    write_between_markers(args.page, "peers", table := curves.table(results))
    print(table)


if __name__ == "__main__":
    main()
