"""Choose the images to label next: where the members disagree, and unlike each other."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import require
from qd4v_tools.console import Parser, PathLike, named_bands
from qd4v_tools.tasks import task_of


def suggest(
    run: PathLike,
    images: PathLike,
    *,
    out: PathLike,
    count: int = 10,
    data: PathLike | None = None,
    bands: Sequence[int] | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Write ``suggestions.csv`` and its page to `out`, and give the table's rows."""
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline import suggesting

    require(type(count) is int and count >= 1, "--count", count, "1 or more")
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
    parser.common("run")
    parser.add_argument("images", metavar="DIR", help="the unlabelled images, with subfolders")
    parser.add_argument("--count", type=int, metavar="N", help="how many to choose; default: 10")
    parser.add_argument("--out", metavar="DIR", required=True, help="where results go")
    parser.common("--data", "--bands", "--device")
    return parser.run(suggest, argv)


if __name__ == "__main__":
    raise SystemExit(main())
