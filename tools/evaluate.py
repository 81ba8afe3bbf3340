"""Score a run's members, baseline and fusion, on its own data or on other data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_pretrain.core.progress import listening
from qd4v_tools.console import Parser, PathLike, named_bands
from qd4v_tools.modules import import_modules
from qd4v_tools.tasks import model_kind, require_segmenter


@listening()
def evaluate(
    run: PathLike,
    *,
    data: PathLike | None = None,
    tta: bool = False,
    ignore_index: int | str | Sequence[int | str] | None = None,
    drawn_on: str | None = None,
    device: str = "auto",
    bands: Sequence[int] | None = None,
    imports: PathLike | Sequence[PathLike] | None = None,
) -> dict[str, Any]:
    """Write ``metrics.json`` and ``report.html`` again, and give the contents of the first."""
    from qd4v_pretrain.core import runs

    import_modules(imports)
    folder, bands = None if data is None else Path(data), named_bands(bands)
    if tta or ignore_index is not None:
        require_segmenter(Path(run), "--tta" if tta else "--ignore-index")
    kind = model_kind(Path(run))
    # From before the model is read, or its scores could be written into the run that replaced it.
    with runs.locked(Path(run)):
        if kind == "readout":
            from qd4v_tools.readout.evaluation import evaluate_readout

            return evaluate_readout(
                Path(run), None if data is None else str(data), device, drawn_on, bands
            )
        if kind == "detector":
            from qd4v_dense.det.commands.evaluation import evaluate_detector

            return evaluate_detector(Path(run), folder, device, drawn_on, bands)
        from qd4v_dense.seg.commands.evaluation import evaluate_segmenter

        flags = {"ignore_index": ignore_index, "drawn_on": drawn_on, "bands": bands}
        reading = {key: value for key, value in flags.items() if value is not None}
        return evaluate_segmenter(Path(run), folder, device, tta, reading)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    parser.common("run", "--data")
    parser.add_argument("--tta", action="store_true", help="average over scales and flips")
    parser.common("--ignore-index", "--drawn-on", "--bands", "--import", "--device")
    return parser.run(evaluate, argv)


if __name__ == "__main__":
    raise SystemExit(main())
