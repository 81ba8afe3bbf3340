"""Runs every benchmark that this machine can, one at a time, and writes the docs' table of ratios.

Those on generated data need only torch, torchvision, timm, scikit-learn and safetensors, and not
even QD4V installed. One that lacks a package or its data is skipped, with the reason.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from catalogue import BENCHMARKS, HERE, Benchmark, make_table
from pages import write_between_markers

ROOT = HERE.parent
_PROBE = "import torch; print('cuda' if torch.cuda.is_available() else 'cpu')"


class Checkout:
    """Runs Python on this tree, with its two renamed packages linked under their names."""

    def __init__(self, scratch: Path) -> None:
        for name in ("tools", "configs"):
            (scratch / f"qd4v_{name}").symlink_to(ROOT / name)
        folders = [ROOT, scratch, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}

    def run(self, *words: object) -> str | None:
        """What it printed, or None if it failed."""
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, env=self.environment, stdout=subprocess.PIPE, text=True)
        return None if done.returncode else done.stdout


def lacking(benchmark: Benchmark, data: Path | None) -> list[str]:
    packages = [name for name in benchmark.needs if find_spec(name) is None]
    folders = [name for name in benchmark.data if data is None or not (data / name).is_dir()]
    return [*packages, *(f"{name}/ under --data" for name in folders)]


def measure(args: argparse.Namespace, checkout: Checkout, scratch: Path) -> list[str]:
    """Gives the names of those that failed."""
    device = args.device or (checkout.run("-c", _PROBE) or "cpu").strip()
    ensemble, failed = scratch / "ensemble", []
    for name in args.only:
        benchmark = BENCHMARKS[name]
        if missing := lacking(benchmark, args.data):
            print(f"{name}: skipped, for want of {', '.join(missing)}", flush=True)
            continue
        print(f"{name}: running on {device}", flush=True)
        if "{ensemble}" in benchmark.command and not ensemble.exists():
            # Stock networks can hold this recipe's members, which have no dilation.
            checkout.run(
                *("-m", "qd4v_tools.cli", "pretrain", "pooled.yaml", "--device", device),
                *("--data", args.data / "imagenet-mini", "--backbone", "resnet18.a1_in1k"),
                *("--work-dir", ensemble, "--cfg-options", "steps=20", "report_images=16"),
            )
        script, *words = (
            word.format(data=args.data, ensemble=ensemble) for word in benchmark.command.split()
        )
        output = checkout.run(HERE / script, *words, "--device", device)
        if output is None:
            failed.append(name)
            continue
        # A framework may have printed first.
        result = json.loads(output[("\n" + output).rindex("\n{") :])
        path = args.results / device.partition(":")[0] / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, **result}, indent=1) + "\n")
        print(*(f"  {label}: {x}" for label, x in result["ratios"].items()), sep="\n", flush=True)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="holds the data sets of docs/results.md")
    parser.add_argument("--device", help="default: a GPU where there is one")
    parser.add_argument("--tests", action="store_true", help="run the device tests first")
    parser.add_argument("--only", nargs="*", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "speed.md")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkout = Checkout(Path(folder))
        passed = not args.tests or checkout.run("-m", "unittest", "-v", "test_devices") is not None
        failed = ["the device tests"] * (not passed) + measure(args, checkout, Path(folder))
    write_between_markers(args.page, "ratios", make_table(args.results))
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
