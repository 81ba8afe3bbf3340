"""What the hand-written RoIAlign saves of a whole ``train-det``, from its first import."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from machine import describe_machine
from turns import Command, seconds_of, thin

STOCK = {"qd4v_dense.det.fast_layers._ROIAlign": "resolve('detectron2.layers.ROIAlign')"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds bccd/")
    parser.add_argument("--every", type=int, default=1, help="cuts images and steps by this factor")
    parser.add_argument("words", nargs="*", help="for train-det, after --")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        thin(args.data / "bccd", data := Path(scratch, "bccd"), args.every)
        commands = [
            Command(
                ["train-det", "--data", data, "--work-dir", Path(scratch, name), *args.words],
                replaced=own,
            )
            for name, own in (("ours", {}), ("stock", STOCK))
        ]
        ours, stock = seconds_of(commands)
    found = {
        "with it": round(ours, 1),
        "without": round(stock, 1),
        "saved": round(1 - ours / stock, 2),
    }
    print(json.dumps({"machine": describe_machine(), **found}, indent=2))


if __name__ == "__main__":
    main()
