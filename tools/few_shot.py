"""Score an ensemble on N-way K-shot episodes, or for regression on small draws of train."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike, as_sources, named_bands
from qd4v_tools.linear_eval import DATA_HELP, read_settings


@listening()
def few_shot(
    config: PathLike | None = None,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    images: PathLike | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    ways: int | None = None,
    shots: int | None = None,
    episodes: int | None = None,
    fraction: float | None = None,
    share: float | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    drawn_on: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
    bands: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write a report to `work_dir`, and give the contents of ``metrics.json``.

    `share` is another name for `fraction`.
    """
    from qd4v_tools.readout.few_shot import run_few_shot

    flags: dict[str, Any] = {"ways": ways, "shots": shots, "episodes": episodes, "seed": seed}
    flags["fraction"] = share if fraction is None else fraction
    inputs = {
        "data": data,
        "images": images,
        "backbone": as_sources(backbone),
        "drawn_on": drawn_on,
        "bands": named_bands(bands),
    }
    settings = read_settings(config, cfg_options, {**flags, **inputs})
    return run_few_shot(settings, Path(work_dir), device=device, overwrite=overwrite, resume=resume)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("few-shot", __doc__).training(DATA_HELP, several=True)
    parser.add_argument("--ways", type=int, help="classes in an episode; default: 5")
    parser.add_argument("--shots", type=int, help="images of each to learn from; default: 5")
    parser.add_argument("--episodes", type=int, help="default: 2000")
    parser.add_argument(
        "--fraction",
        "--share",
        type=float,
        help="the fraction of train that regression learns from; default: 0.05",
    )
    parser.common("--images", "--drawn-on")
    return parser.run(few_shot, argv)


if __name__ == "__main__":
    raise SystemExit(main())
