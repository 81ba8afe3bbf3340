"""Whether the 95% interval of a run on 20 labelled images holds its score on a set's other images.

Each draw trains as a user would, and adds one line to draws.jsonl in --out, so the same command
goes on where it stopped. The feature cache shares the backbones' passes between the draws.
"""

import json
import random
import shutil
import time
from pathlib import Path
from statistics import mean
from typing import Any

from few_labels import every_pair, parser_for, print_table, spaced, train
from suite import SETS, lay_out

import qd4v

Draw = dict[str, Any]


def one_draw(data: Path, wanted: Draw, folder: Path) -> Draw:
    name, start = wanted["set"], time.perf_counter()
    pairs = every_pair(data, name)
    drawn = sorted(random.Random(wanted["draw"]).sample(pairs, wanted["images"]))
    others = spaced([pair for pair in pairs if pair not in drawn], wanted["most_others"])
    lay_out({"test": others}, SETS[name][1], folder / "others")
    options = {"train_cfg.learning_curve": False}  # which changes neither the model nor its score
    own = train(name, {"train": drawn}, folder, preset=wanted["preset"], cfg_options=options)
    rest = qd4v.evaluate(folder / "run", data=folder / "others")
    shutil.rmtree(folder)
    return {
        **wanted,
        "split": own["split"],
        "score": own["fused"],
        "interval": own["intervals"]["fused"],
        "others": rest["images"]["report"],
        "others_score": rest["fused"],
        "seconds": round(time.perf_counter() - start),
    }


def summary_of(name: str, draws: list[Draw]) -> list[Any]:
    errors = [x["score"] - x["others_score"] for x in draws]
    printed = [x for x in draws if x["interval"]]
    held = sum(x["interval"][0] <= x["others_score"] <= x["interval"][1] for x in printed)
    width = mean(x["interval"][1] - x["interval"][0] for x in printed) if printed else "n/a"
    return [name, mean(map(abs, errors)), mean(errors), f"{held} of {len(printed)}", width]


def main() -> None:
    parser = parser_for(__doc__, "cross-validation", ("dubai", "cracks"))
    parser.add_argument("--preset", default="default")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--images", type=int, default=20, help="in each draw")
    parser.add_argument("--most-others", type=int, default=100, help="to score each model on")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    (lines := args.out / "draws.jsonl").touch()
    done = [json.loads(line) for line in lines.read_text().splitlines()]
    settings = {key: getattr(args, key) for key in ("preset", "images", "most_others")}

    rows = [["", "Mean absolute error", "Mean error", "Intervals that hold", "Mean width"]]
    for name in args.sets:
        draws = []
        for number in range(args.draws):
            wanted = {"set": name, "draw": number, **settings}
            found = next((x for x in done if wanted.items() <= x.items()), None)
            if found is None:
                found = one_draw(args.data, wanted, args.out / f"{name}-{number}")
                with lines.open("a") as file:
                    file.write(json.dumps(found) + "\n")
            print(json.dumps(found), flush=True)
            draws.append(found)
        rows.append(summary_of(name, draws))
    print_table(rows)


if __name__ == "__main__":
    main()
