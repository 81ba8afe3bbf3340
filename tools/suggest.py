"""Choose the images to label: unlike each other and, with a run, where its members disagree."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError, require
from qd4v_tools.console import Parser, PathLike, named_bands
from qd4v_tools.tasks import task_of


def suggest(
    run: PathLike | None = None,
    images: PathLike | None = None,
    *,
    out: PathLike,
    count: int = 10,
    data: PathLike | None = None,
    bands: Sequence[int] | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Write ``suggestions.csv`` and its page to `out`, and give the table's rows.

    One folder alone is the images, and the first ones to label are chosen with no run.
    """
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline import suggesting
    from qd4v_core.runs import METRICS

    require(type(count) is int and count >= 1, "--count", count, "1 or more")
    if images is None:
        run, images = None, run
    if images is None or (run is None and Path(images, METRICS).is_file()):
        raise InputError("Name the folder of unlabelled images, after the run if there is one.")
    if run is None:
        if data is not None:
            raise InputError("--data tells where a run's images are. Name a run, or leave it out.")
        return suggesting.suggest_first(
            Path(images),
            Path(out),
            count=count,
            bands=named_bands(bands),
            device=choose_device(device),
        )
    return suggesting.suggest(
        task_of(Path(run)),
        Path(run),
        Path(images),
        Path(out),
        count=count,
        data=None if data is None else Path(data),
        bands=named_bands(bands),
        device=choose_device(device),
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("suggest", __doc__)
    meaning = "a run of train-seg, train-det or linear-eval; leave it out before any labels"
    parser.common("run", nargs="?", help=meaning)
    parser.add_argument("images", metavar="DIR", help="the unlabelled images, with subfolders")
    parser.add_argument("--count", type=int, metavar="N", help="how many to choose; default: 10")
    parser.add_argument("--out", metavar="DIR", required=True, help="where results go")
    parser.common("--data", "--bands", "--device")
    return parser.run(suggest, argv)


if __name__ == "__main__":
    raise SystemExit(main())
