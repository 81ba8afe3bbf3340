"""Fit a linear classifier or regressor on each branch of an ensemble, and fuse them."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qd4v_core.errors import require
from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike, find_config, require_launcher
from qd4v_tools.tasks import given, options_of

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
    from qd4v_core.devices import choose_device
    from qd4v_core.parallel.processes import Processes, join_processes
    from qd4v_core.pipeline.training import train
    from qd4v_tools.readout.task import Readouts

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
    task, chosen_device = Readouts(), choose_device(device)
    path = None if config is None else find_config(config, "readout")
    settings = task.configure(path, options_of(task.kind, flags, cfg_options), chosen_device)
    fit = partial(train, task, settings, Path(work_dir), overwrite=overwrite, resume=resume)
    if launcher == "none":
        return fit(Processes(chosen_device))
    require(settings.method == "probe", "method", settings.method, "probe with --launcher")
    with join_processes(device) as processes:
        return fit(processes)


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
