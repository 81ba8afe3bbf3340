"""Score a run's members, baseline and fusion, on its own data or on other data."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_tools.console import PathLike, add_device, run_command
from qd4v_tools.tasks import holds_detector


def evaluate(
    run: PathLike, *, data: PathLike | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Write ``metrics.json`` and ``report.html`` again, and give the contents of the first."""
    folder = None if data is None else Path(data)
    if holds_detector(Path(run)):
        from qd4v_dense.det.evaluation import evaluate_detector

        return evaluate_detector(Path(run), folder, device)
    from qd4v_dense.seg.evaluation import evaluate_segmenter

    return evaluate_segmenter(Path(run), folder, device)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qd4v evaluate", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg or train-det")
    parser.add_argument("--data", metavar="DIR", help="default: where the run's data was")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: evaluate(**args))


if __name__ == "__main__":
    sys.exit(main())
