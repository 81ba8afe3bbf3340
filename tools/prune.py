"""Keep only the branches of a segmenter that did best together on held-out images."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_tools.console import PathLike, add_device, run_command
from qd4v_tools.tasks import require_segmenter


def prune(
    run: PathLike,
    *,
    keep: int,
    work_dir: PathLike,
    data: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a smaller run to `work_dir`, score it, and give the contents of ``metrics.json``."""
    require_segmenter(Path(run), "prune")
    from qd4v_dense.seg.commands.pruning import prune_segmenter

    folder = None if data is None else Path(data)
    return prune_segmenter(
        Path(run), keep, Path(work_dir), folder, device=device, overwrite=overwrite
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qd4v prune", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg")
    parser.add_argument("--keep", metavar="K", type=int, required=True, help="how many branches")
    parser.add_argument("--work-dir", metavar="NEW", required=True, help="where the new run goes")
    parser.add_argument("--data", metavar="DIR", help="default: where the run's data was")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in NEW")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: prune(**args))


if __name__ == "__main__":
    sys.exit(main())
