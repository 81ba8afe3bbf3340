"""Score a run's members, baseline and fusion, on its own data or on other data."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_tools.console import PathLike, add_device, run_command
from qd4v_tools.tasks import model_kind, require_segmenter


def evaluate(
    run: PathLike, *, data: PathLike | None = None, tta: bool = False, device: str = "auto"
) -> dict[str, Any]:
    """Write ``metrics.json`` and ``report.html`` again, and give the contents of the first."""
    folder = None if data is None else Path(data)
    if tta:
        require_segmenter(Path(run), "--tta")
    kind = model_kind(Path(run))
    if kind == "readout":
        from qd4v_tools.readout.evaluation import evaluate_readout

        return evaluate_readout(Path(run), None if data is None else str(data), device)
    if kind == "detector":
        from qd4v_dense.det.evaluation import evaluate_detector

        return evaluate_detector(Path(run), folder, device)
    from qd4v_dense.seg.evaluation import evaluate_segmenter

    return evaluate_segmenter(Path(run), folder, device, tta)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qd4v evaluate", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a run of train-seg, train-det or linear-eval")
    parser.add_argument("--data", metavar="DIR", help="default: where the run's data was")
    parser.add_argument("--tta", action="store_true", help="average over scales and flips")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: evaluate(**args))


if __name__ == "__main__":
    sys.exit(main())
