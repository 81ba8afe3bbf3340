"""Fit a linear classifier or regressor on each branch of an ensemble, and fuse them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import require
from qd4v_core.progress import listening
from qd4v_core.settings import validated
from qd4v_tools.console import (
    Parser,
    PathLike,
    as_sources,
    find_config,
    named_bands,
    require_launcher,
    shipped_configs,
)

if TYPE_CHECKING:
    from qd4v_tools.readout.settings import Settings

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
    from qd4v_core.parallel.delegating import lead
    from qd4v_tools.readout.training import fit_readout

    require_launcher(launcher, "linear-eval")
    others = None if shift is None else [str(path) for path in shift]
    flags = {
        "data": data,
        "images": images,
        "backbone": as_sources(backbone),
        "shift": others,
        "method": method,
        "seed": seed,
        "folds": folds,
        "groups": groups,
    }
    reading = {"drawn_on": drawn_on, "bands": named_bands(bands)}
    settings = read_settings(config, cfg_options, {**flags, **reading})
    fit = partial(fit_readout, settings, Path(work_dir), overwrite=overwrite, resume=resume)
    if launcher == "none":
        return fit(device=device)
    require(settings.method == "probe", "method", settings.method, "probe with --launcher")
    return lead(device, lambda processes: fit(device=str(processes.device))) or {}


def read_settings(
    config: PathLike | None, options: Mapping[str, Any] | None, flags: Mapping[str, Any]
) -> Settings:
    from dataclasses import asdict

    from qd4v_core.setting_files import read_settings as read
    from qd4v_tools.readout.settings import Settings

    path = None if config is None else find_config(config, "readout")
    settings = read(Settings, path, options or {}, shipped_configs() / "readout")
    given = {key: value for key, value in flags.items() if value is not None}
    return validated(Settings, {**asdict(settings), **given})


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
