"""Write a segmenter as one ONNX file that takes RGB images of any size."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_tools.console import Parser, PathLike
from qd4v_tools.tasks import require_segmenter


def export(run: PathLike, *, out: PathLike, overwrite: bool = False) -> Path:
    """The file is written only once ONNX Runtime has agreed with torch."""
    require_segmenter(Path(run), "export")
    from qd4v_dense.seg.commands.export import export_segmenter

    return export_segmenter(Path(run), Path(out), overwrite)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg")
    parser.add_argument("--out", metavar="FILE.onnx", required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    return parser.run(export, argv)


if __name__ == "__main__":
    raise SystemExit(main())
