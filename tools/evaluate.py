"""Score a run's members, baseline and fusion, on its own data or on other data."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_tools.console import (
    PathLike,
    add_bands,
    add_device,
    add_drawn_on,
    add_ignore_index,
    named_bands,
    run_command,
)
from qd4v_tools.tasks import model_kind, require_segmenter


def evaluate(
    run: PathLike,
    *,
    data: PathLike | None = None,
    tta: bool = False,
    ignore_index: int | str | Sequence[int | str] | None = None,
    drawn_on: str | None = None,
    device: str = "auto",
    bands: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write ``metrics.json`` and ``report.html`` again, and give the contents of the first."""
    folder, bands = None if data is None else Path(data), named_bands(bands)
    if tta or ignore_index is not None:
        require_segmenter(Path(run), "--tta" if tta else "--ignore-index")
    kind = model_kind(Path(run))
    if kind == "readout":
        from qd4v_tools.readout.evaluation import evaluate_readout

        return evaluate_readout(
            Path(run), None if data is None else str(data), device, drawn_on, bands
        )
    if kind == "detector":
        from qd4v_dense.det.commands.evaluation import evaluate_detector

        return evaluate_detector(Path(run), folder, device, drawn_on, bands)
    from qd4v_dense.seg.commands.evaluation import evaluate_segmenter

    flags = {"ignore_index": ignore_index, "drawn_on": drawn_on, "bands": bands}
    reading = {key: value for key, value in flags.items() if value is not None}
    return evaluate_segmenter(Path(run), folder, device, tta, reading)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qd4v evaluate", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a run of train-seg, train-det or linear-eval")
    parser.add_argument("--data", metavar="DIR", help="default: where the run's data was")
    parser.add_argument("--tta", action="store_true", help="average over scales and flips")
    add_ignore_index(parser)
    add_drawn_on(parser)
    add_bands(parser, "the run's")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: evaluate(**args))


if __name__ == "__main__":
    sys.exit(main())
