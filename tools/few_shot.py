"""Score an ensemble on N-way K-shot episodes, or for regression on small draws of train."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike, find_config
from qd4v_tools.linear_eval import DATA_HELP
from qd4v_tools.tasks import given, options_of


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
    cfg_options: Mapping[str, Any] | None = None,
    drawn_on: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    resume: bool = False,
    bands: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Write a report to `work_dir`, and give the contents of ``metrics.json``."""
    from qd4v_core.devices import choose_device
    from qd4v_tools.readout.few_shot import FewShot

    flags = given(
        data=data, images=images, backbone=backbone, seed=seed, drawn_on=drawn_on, bands=bands
    )
    options = options_of(FewShot.kind, flags, cfg_options)
    options |= given(ways=ways, shots=shots, episodes=episodes, fraction=fraction)
    chosen_device = choose_device(device)
    path = None if config is None else find_config(config, "readout")
    settings = FewShot().configure(path, options, chosen_device)
    return FewShot().run(settings, Path(work_dir), chosen_device, overwrite, resume)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("few-shot", __doc__).training(DATA_HELP, several=True)
    parser.add_argument("--ways", type=int, help="classes in an episode; default: 5")
    parser.add_argument("--shots", type=int, help="images of each to learn from; default: 5")
    parser.add_argument("--episodes", type=int, help="default: 2000")
    parser.add_argument(
        "--fraction",
        type=float,
        help="the fraction of train that regression learns from; default: 0.05",
    )
    parser.common("--images", "--drawn-on")
    return parser.run(few_shot, argv)


if __name__ == "__main__":
    raise SystemExit(main())
