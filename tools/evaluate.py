"""Score a run's members, baseline and fusion, on its own data or on other data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.modules import import_modules
from qd4v_tools.tasks import given, task_of


@listening()
def evaluate(
    run: PathLike,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    tta: bool = False,
    ignore_index: int | str | Sequence[int | str] | None = None,
    drawn_on: str | None = None,
    device: str = "auto",
    bands: Sequence[int] | None = None,
    imports: PathLike | Sequence[PathLike] | None = None,
    shift: PathLike | None = None,
) -> dict[str, Any]:
    """Write ``metrics.json`` and ``report.html`` again, and give the contents of the first.

    `shift` takes the place of `data`, to score a classifier only among the classes both have.
    """
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline import evaluation

    import_modules(imports)
    flags = given(
        images=images,
        masks=masks,
        tta=tta or None,
        ignore_index=ignore_index,
        drawn_on=drawn_on,
        bands=bands,
        shift=shift,
    )
    task = task_of(Path(run), *flags)
    if shift is not None and data is not None:
        raise InputError("--data and --shift both name the data to score. Pass only one.")
    named = shift or data
    folder = None if named is None else Path(named)
    return evaluation.evaluate(task, Path(run), folder, flags, choose_device(device))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    parser.common("run", "--data", "--images", "--masks")
    parser.add_argument(
        "--shift",
        metavar="DIR",
        help="in place of --data: score a classifier only among the classes that DIR has too",
    )
    parser.add_argument("--tta", action="store_true", help="average over scales and flips")
    parser.common("--ignore-index", "--drawn-on", "--bands", "--import", "--device")
    return parser.run(evaluate, argv)


if __name__ == "__main__":
    raise SystemExit(main())
