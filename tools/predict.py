"""Write an index mask and an overlay for each picture."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from qd4v_tools.console import PathLike, add_device, run_command


def predict(
    run: PathLike, pictures: PathLike, *, out: PathLike, device: str = "auto"
) -> list[Path]:
    """Write ``out/<stem>.png`` and ``out/overlays/<stem>.jpg``, and give the masks' paths."""
    from qd4v_dense.seg.prediction import predict_masks

    return predict_masks(Path(run), Path(pictures), Path(out), device)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qd4v predict", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="the work directory of a finished train-seg")
    parser.add_argument("pictures", metavar="IMAGE|DIR", help="a picture, or a folder of them")
    parser.add_argument("--out", metavar="DIR", required=True, help="where the masks go")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: predict(**args))


if __name__ == "__main__":
    sys.exit(main())
