"""Score a run's members, baseline and fusion, on its own data or on other data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike, as_text, named_bands
from qd4v_tools.modules import import_modules
from qd4v_tools.tasks import model_kind, require_kind, require_segmenter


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
    from qd4v_core import runs
    from qd4v_core.data.learnt import NothingUnseenError, out_of_fold_scores

    import_modules(imports)
    if tta or ignore_index is not None:
        require_segmenter(Path(run), "--tta" if tta else "--ignore-index")
    if masks is not None:
        require_segmenter(Path(run), "--masks")
    if shift is not None:
        require_kind(Path(run), "--shift", "readout")
        if data is not None:
            raise InputError("--data and --shift both name the data to score. Pass only one.")
    flags = {"ignore_index": ignore_index, "drawn_on": drawn_on, "bands": named_bands(bands)}
    flags |= {"images": as_text(images), "masks": as_text(masks)}
    reading = {key: value for key, value in flags.items() if value is not None}
    kind = model_kind(Path(run))
    # From before the model is read, or its scores could be written into the run that replaced it.
    with runs.locked(Path(run)):
        try:
            return _score(Path(run), kind, shift or data, device, tta, reading, shift is not None)
        except NothingUnseenError as error:
            as_trained = error.own_data and not (tta or reading or shift)
            if as_trained and (metrics := out_of_fold_scores(Path(run))):
                return metrics
            raise


def _score(
    run: Path,
    kind: object,
    data: PathLike | None,
    device: str,
    tta: bool,
    reading: dict[str, Any],
    shift: bool,
) -> dict[str, Any]:
    folder = None if data is None else Path(data)
    drawn_on, bands = reading.get("drawn_on"), reading.get("bands")
    images = reading.get("images")
    if kind == "readout":
        from qd4v_tools.readout.evaluation import evaluate_readout

        return evaluate_readout(run, as_text(data), device, drawn_on, bands, shift, images)
    if kind == "detector":
        from qd4v_dense.det.task.evaluation import evaluate_detector

        return evaluate_detector(run, folder, device, drawn_on, bands, images)
    from qd4v_dense.pixels.task.evaluation import evaluate_segmenter

    return evaluate_segmenter(run, folder, device, tta, reading)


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
