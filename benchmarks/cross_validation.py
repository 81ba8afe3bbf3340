"""How far the score of 20 labelled images is from that of the set's other images: with five folds,
and with one shuffled split. Each score is compared with its own run's model.
"""

import argparse
import random
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from few_labels import every_pair, kept, parser_for, print_table, train
from suite import SETS, lay_out

import qd4v

_LIGHT = {"train_cfg.max_locations": 50_000, "train_cfg.learning_curve": False}


def one_draw(args: argparse.Namespace, name: str, draw: int, cell: Path) -> dict[str, Any]:
    pairs = every_pair(args.data, name)
    drawn = sorted(random.Random(draw).sample(pairs, 20))
    lay_out({"test": [x for x in pairs if x not in drawn]}, SETS[name][1], cell / "rest")
    result = {}
    for way, own in (("folds", {"dataset.folds": 5}), ("split", {"dataset.split_by": "shuffle"})):
        options = {**_LIGHT, **own}
        metrics = train(name, {"train": drawn}, cell, preset=args.preset, cfg_options=options)
        rest = qd4v.evaluate(cell / "run", data=cell / "rest")["fused"]
        result[way] = {"score": metrics["fused"], "interval": metrics["intervals"]["fused"]}
        result[way]["rest"] = rest
    (cell / "run" / "model.safetensors").unlink()
    return result


def main() -> None:
    parser = parser_for(__doc__, "cross-validation", ("dubai", "cracks"))
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--preset", default="fast")
    args = parser.parse_args()
    rows: list[list[Any]] = [["", "Mean error", "Mean signed error", "Intervals that hold it"]]
    for name in args.sets:
        cells = ((draw, args.out / f"{name}-{draw}") for draw in range(args.draws))
        results = [kept(cell, partial(one_draw, args, name, draw, cell)) for draw, cell in cells]
        for way in ("split", "folds"):
            own = [result[way] for result in results]
            errors = [x["score"] - x["rest"] for x in own]
            held = sum(x["interval"][0] <= x["rest"] <= x["interval"][1] for x in own)
            rows.append([f"{name}, {way}", mean(map(abs, errors)), mean(errors), held])
    print_table(rows)


if __name__ == "__main__":
    main()
