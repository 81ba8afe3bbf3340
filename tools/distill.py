"""Train one member and its head to predict as a whole fused segmenter does."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_pretrain.core.settings import validated
from qd4v_tools.console import PathLike, add_device, run_command
from qd4v_tools.tasks import require_segmenter


def distill(
    run: PathLike,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    unlabelled: PathLike | None = None,
    steps: int = 600,
    lr: float | None = None,
    rate: float = 0.004,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Write a run with one branch to `work_dir`, and give the contents of ``metrics.json``.

    `rate` is another name for `lr`.
    """
    require_segmenter(Path(run), "distill")
    from qd4v_dense.seg.commands.distilling import distill_segmenter
    from qd4v_dense.seg.commands.student import Schedule

    folders = (None if path is None else Path(path) for path in (data, unlabelled))
    flags: dict[str, Any] = {"device": device, "overwrite": overwrite, "resume": resume}
    given = {"steps": steps, "lr": rate if lr is None else lr, "seed": seed}
    schedule = validated(Schedule, given, "--")
    return distill_segmenter(Path(run), Path(work_dir), schedule, *folders, **flags)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qd4v distill", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg")
    parser.add_argument("--work-dir", metavar="NEW", required=True, help="where the new run goes")
    parser.add_argument("--data", metavar="DIR", help="default: where the run's data was")
    parser.add_argument("--unlabelled", metavar="DIR", help="more images to learn from")
    parser.add_argument("--steps", type=int, help="of two images each; default: 600")
    parser.add_argument(
        "--lr",
        "--rate",
        type=float,
        help="the learning rate, relative to the weights' size; default: 0.004",
    )
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in NEW")
    parser.add_argument("--resume", action="store_true", help="go on with the run in NEW")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: distill(**args))


if __name__ == "__main__":
    sys.exit(main())
