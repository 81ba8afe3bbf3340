"""Write a segmenter, a detector or a readout as one ONNX file that takes RGB images of any size."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.tasks import model_kind, require_kind


def export(
    run: PathLike,
    *,
    out: PathLike,
    overwrite: bool = False,
    int8: bool = False,
    data: PathLike | None = None,
    whole_scenes: bool | None = None,
) -> Path:
    """The file is written only once ONNX Runtime has agreed with torch."""
    if data is not None and not int8:
        raise InputError("--data is where --int8 finds its images. Add --int8, or leave it out.")
    if whole_scenes is not None:
        require_kind(Path(run), "--whole-scenes", "segmenter", "detector")
    from qd4v_core.exporting.job import export_run

    folder = None if data is None else Path(data)
    load = partial(_load, whole_scenes=whole_scenes)
    return export_run(Path(run), load, Path(out), overwrite, int8, folder)


def _load(run: Path, whole_scenes: bool | None) -> Any:
    if (kind := model_kind(run)) == "readout":
        from qd4v_tools.readout.export import ExportedReadout

        return ExportedReadout(run)
    if kind == "detector":
        from qd4v_dense.det.task.export import ExportedDetector

        return ExportedDetector(run, whole_scenes)
    from qd4v_dense.pixels.task.export import ExportedSegmenter

    return ExportedSegmenter(run, whole_scenes)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    parser.common("run")
    parser.add_argument("--out", metavar="FILE.onnx", required=True, help="the file to write")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantise it, and say what that costs on held-out images",
    )
    parser.common("--data", help="for --int8; default: where the run's data was")
    parser.common("--whole-scenes")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    return parser.run(export, argv)


if __name__ == "__main__":
    raise SystemExit(main())
