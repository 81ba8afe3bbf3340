"""What int8 costs a segmenter: each is trained with and without it, and scored on val.

Test is not read. A run with another seed finds its features in the cache, so seeds are cheap.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from machine import cold_cache, describe_machine
from study.layouts import lay_out

from qd4v_tools.train_seg import train_seg

SETS = ("camvid", "nyu", "dubai", "chase", "cracks")


def mean_score(data: Path, backbone: str, int8: bool, seeds: int) -> float:
    """`backbone` gets a linear head. ``default`` is the default segmenter."""
    flags: dict[str, Any] = {"data": data, "cfg_options": {"model.backbone.int8": int8}}
    if backbone != "default":
        flags.update(config="folder_qd.py", backbone=backbone)
    scores = []
    with cold_cache(), tempfile.TemporaryDirectory() as runs, redirect_stdout(sys.stderr):
        for seed in range(seeds):
            scores.append(train_seg(work_dir=Path(runs, str(seed)), seed=seed, **flags)["fused"])
    return round(statistics.mean(scores), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds camvid/, nyu/ and so on")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--backbones", nargs="+", default=["default"])
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    print(describe_machine())
    for name in args.sets:
        with tempfile.TemporaryDirectory() as scratch:
            lay_out((args.data / name).resolve(), data := Path(scratch, name), "val", {})
            for backbone in args.backbones:
                exact, rounded = (mean_score(data, backbone, x, args.seeds) for x in (False, True))
                row = {"set": name, "backbone": backbone, "without": exact, "int8": rounded}
                print(json.dumps({**row, "change": round(rounded - exact, 2)}), flush=True)


if __name__ == "__main__":
    main()
