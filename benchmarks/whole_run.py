"""A whole ``qd4v train-seg``, from its first import to its report, against its backbone passes.

The passes are timed inside the same run: the median pass, times the number of images. So passes
that the report adds count against the run.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CamVid, in SegNet's layout")
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--float32", action="store_true")
    args, start = parser.parse_args(), time.perf_counter()

    import qd4v_dense.seg  # noqa: F401

    # isort: split
    from machine import cold_cache, describe_machine, seconds

    from qd4v_dense.seg import backbone, fitting
    from qd4v_dense.seg.commands import training
    from qd4v_pretrain.core.devices import choose_device, has_bfloat16
    from qd4v_tools.cli import main as qd4v

    device, times = choose_device(args.device), defaultdict(list)
    times["importing"].append(time.perf_counter() - start)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*given: Any, **named: Any) -> Any:
            result = []
            times[name].append(seconds(lambda: result.append(function(*given, **named)), device))
            return result[0]

        return run

    for name, owner, attribute in (
        ("passes", backbone.QDBackbone, "pyramids"),
        ("checking", training, "prepare"),
        ("reading locations, with passes", fitting, "sample_cells"),
        ("solving", fitting, "fit_heads"),
        ("scoring, with passes", training, "score"),
        ("reporting", training, "write_results"),
    ):
        setattr(owner, attribute, timed(name, getattr(owner, attribute)))
    with tempfile.TemporaryDirectory() as run, cold_cache():
        flags = ["--data", str(args.data), "--backbone", args.backbone, "--device", args.device]
        flags += ["--cfg-options", "model.backbone.amp=False"] * args.float32
        if qd4v(["train-seg", "camvid_qd.py", "--work-dir", run, *flags]):
            raise SystemExit(1)
        metrics = json.loads(Path(run, "metrics.json").read_text())
    whole = time.perf_counter() - start
    passes = statistics.median(times.pop("passes")) * sum(metrics["pictures"].values())
    spent = {"whole": whole, "passes": passes, **{name: sum(x) for name, x in times.items()}}
    label = f"CamVid, {'bfloat16' if has_bfloat16(device) and not args.float32 else 'float32'}"
    result = {
        "machine": describe_machine(),
        "mIoU": round(metrics["fused"], 2),
        "seconds": {name: round(x, 1) for name, x in spent.items()},
        "ratios": {label: round(whole / passes, 2)},
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
