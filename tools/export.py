"""Write a segmenter, a detector or a readout as one ONNX file that takes RGB images of any size."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_core.errors import InputError
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.tasks import given, task_of


def export(
    run: PathLike,
    *,
    out: PathLike,
    overwrite: bool = False,
    int8: bool = False,
    small: bool = False,
    data: PathLike | None = None,
    whole_scenes: bool | None = None,
) -> Path:
    """The file is written only once ONNX Runtime has agreed with torch."""
    int8 = int8 or small
    if data is not None and not int8:
        raise InputError("--data is where --int8 finds its images. Add --int8, or leave it out.")
    from qd4v_core.exporting.job import export_run

    flags = given(whole_scenes=whole_scenes, small=small or None)
    task = task_of(Path(run), *flags)
    folder = None if data is None else Path(data)
    return export_run(
        task, Path(run), flags, Path(out), overwrite=overwrite, int8=int8, data=folder
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    parser.common("run")
    parser.add_argument("--out", metavar="FILE.onnx", required=True, help="the file to write")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantise it, and say what that costs on held-out images",
    )
    parser.add_argument(
        "--small",
        action="store_true",
        help="one member of a detector, in int8, in a graph with no loops and so no tiles",
    )
    parser.common("--data", help="for --int8; default: where the run's data was")
    parser.common("--whole-scenes")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    return parser.run(export, argv)


if __name__ == "__main__":
    raise SystemExit(main())
