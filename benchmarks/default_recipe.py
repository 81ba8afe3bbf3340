"""Do an ensemble's members differ, and stay good, on images of a kind that they never saw?

Measures invariance and a linear probe on the val split of a folder of classes. Test is not read.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from machine import describe_machine
from study.layouts import lay_out

from qd4v_tools.invariance import invariance
from qd4v_tools.linear_eval import linear_eval

_APART = 0.2


def judge(measured: dict[str, Any]) -> dict[str, Any]:
    """From the ``invariance`` of a run's metrics."""
    columns = dict(zip(measured["transforms"], np.array(measured["centred"]).T, strict=True))
    return {
        "centred": {name: column.round(2).tolist() for name, column in columns.items()},
        f"members from least to most invariant, where they span {_APART}": {
            name: column[:-1].argsort().tolist()
            for name, column in columns.items()
            if np.ptp(column[:-1]) >= _APART
        },
        "range": dict(zip(columns, np.round(measured["range"], 3).tolist(), strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ensemble", help="a run of `qd4v pretrain`")
    parser.add_argument("--data", type=Path, required=True, help="class folders in train/ and val/")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        lay_out(args.data.resolve(), data := Path(scratch, "data"), "val", {})
        flags: dict[str, Any] = {"data": data, "backbone": args.ensemble}
        measured = invariance(work_dir=Path(scratch, "invariance"), **flags)
        options = {"stages": "last", "grid": 1}
        probe = linear_eval(work_dir=Path(scratch, "probe"), cfg_options=options, **flags)
    scores = np.round([*probe["members"], probe["baseline"]], 1).tolist()
    found = {"linear probe": scores, "warnings": measured["warnings"]}
    print(json.dumps({"machine": describe_machine(), **judge(measured["invariance"]), **found}))


if __name__ == "__main__":
    main()
