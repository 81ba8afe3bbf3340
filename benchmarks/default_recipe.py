"""Do a recipe's members differ and stay good? Measured on one seeded half of a folder's `val`.

Recipes are chosen on the half `tune`. The half `test` is for the final figure only.
"""

from __future__ import annotations

import argparse
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from machine import describe_machine

from qd4v_pretrain.augment.transforms import PUBLISHED
from qd4v_pretrain.data.finding.files import find_images
from qd4v_tools.console import split_options
from qd4v_tools.invariance import invariance
from qd4v_tools.pretrain import pretrain

_CLEAR = 0.05  # two members' order on a transform counts only if they are this far apart


def link_half(data: Path, half: str, target: Path) -> int:
    paths = find_images(data / "val")
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    chosen = order.chunk(2)[half == "test"].tolist()
    for path in (paths[index] for index in chosen):
        link = target / path.relative_to(data)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    (target / "train").symlink_to((data / "train").resolve())
    if (data / "classes.txt").exists():
        shutil.copy(data / "classes.txt", target)
    return len(chosen)


def judge(metrics: dict[str, Any]) -> dict[str, Any]:
    names, centred = metrics["invariance"]["transforms"], np.array(metrics["invariance"]["centred"])
    columns = dict(zip(names, centred.T, strict=True))
    gaps = {name: column[:-1, None] - column[:-1] for name, column in columns.items()}
    return {
        "top1": np.round([*metrics["members"], metrics["baseline"]], 1).tolist(),
        "agreement": np.round(metrics["agreement"][:-1], 1).tolist(),
        "largest_loss_of_top1": round(metrics["baseline"] - min(metrics["members"]), 1),
        "centred": {name: column.round(3).tolist() for name, column in columns.items()},
        "range_of_at_least_0.2": [name for name in names if gaps[name].max() >= 0.2],
        "rank_members_differently": [
            f"{a}, {b}"
            for a, b in itertools.combinations([n for n in names if n in PUBLISHED], 2)
            if ((gaps[a] > _CLEAR) & (gaps[b] < -_CLEAR)).any()
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class folders in train/ and val/")
    parser.add_argument("--half", choices=("tune", "test"), default="tune")
    parser.add_argument("--ensemble", help="measure this one; left out, one is trained")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, run, start = Path(scratch, "data"), Path(scratch, "run"), time.perf_counter()
        count = link_half(args.data, args.half, data)
        if args.ensemble:
            metrics = invariance(data=data, backbone=args.ensemble, work_dir=run, images=count)
        else:
            options = {**split_options(args.cfg_options), "report_images": count}
            metrics = pretrain(data=data, backbone=args.backbone, work_dir=run, cfg_options=options)
    facts = {"machine": describe_machine(), "half": args.half, "pictures": count}
    print(json.dumps({**facts, "seconds": round(time.perf_counter() - start), **judge(metrics)}))


if __name__ == "__main__":
    main()
