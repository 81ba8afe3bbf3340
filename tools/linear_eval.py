"""Fit a linear classifier or regressor on each branch of an ensemble, and fuse them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike, find_config, require_launcher
from qd4v_tools.tasks import given, options_of, train_task

DATA_HELP = "class folders, a CSV file, keypoints, or NAME=DIR for a published data set"


@listening()
def linear_eval(
    config: PathLike | None = None,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    images: PathLike | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    shift: Sequence[PathLike] | None = None,
    method: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    drawn_on: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
    bands: Sequence[int] | None = None,
    folds: int | None = None,
    groups: PathLike | None = None,
    launcher: str = "none",
) -> dict[str, Any]:
    """Write a readout and its report to `work_dir`, and give the contents of ``metrics.json``."""
    require_launcher(launcher, "linear-eval")
    flags = given(
        data=data,
        images=images,
        backbone=backbone,
        shift=None if shift is None else [str(path) for path in shift],
        method=method,
        seed=seed,
        folds=folds,
        groups=groups,
        drawn_on=drawn_on,
        bands=bands,
    )
    return train_task(
        "readout",
        None if config is None else find_config(config, "readout"),
        options_of("readout", flags, cfg_options),
        Path(work_dir),
        device=device,
        overwrite=overwrite,
        resume=resume,
        alone=launcher == "none",
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("linear-eval", __doc__).training(DATA_HELP, several=True)
    parser.add_argument(
        "--shift", nargs="+", action="extend", metavar="DIR", help="other data sets to test on"
    )
    parser.add_argument("--method", help="probe (default), finetune or lp_ft")
    parser.common("--images", "--drawn-on", "--folds", "--groups", "--launcher")
    return parser.run(linear_eval, argv)


if __name__ == "__main__":
    raise SystemExit(main())
