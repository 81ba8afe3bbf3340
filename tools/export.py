"""Write a segmenter as one ONNX file that takes RGB images of any size."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from qd4v_tools.console import PathLike, run_command
from qd4v_tools.tasks import require_segmenter


def export(run: PathLike, *, out: PathLike, overwrite: bool = False) -> Path:
    """The file is written only once ONNX Runtime has agreed with torch."""
    require_segmenter(Path(run), "export")
    from qd4v_dense.seg.commands.export import export_segmenter

    return export_segmenter(Path(run), Path(out), overwrite)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qd4v export", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg")
    parser.add_argument("--out", metavar="FILE.onnx", required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    args = vars(parser.parse_args(argv))
    return run_command(lambda: export(**args))


if __name__ == "__main__":
    sys.exit(main())
