"""Keep only the branches of a segmenter that did best together on held-out images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_tools.console import Parser, PathLike
from qd4v_tools.tasks import require_segmenter


def prune(
    run: PathLike,
    *,
    keep: int,
    work_dir: PathLike,
    data: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a smaller run to `work_dir`, score it, and give the contents of ``metrics.json``."""
    require_segmenter(Path(run), "prune")
    from qd4v_dense.seg.commands.pruning import prune_segmenter

    folder = None if data is None else Path(data)
    return prune_segmenter(
        Path(run), keep, Path(work_dir), folder, device=device, overwrite=overwrite
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("prune", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg")
    parser.add_argument("--keep", metavar="K", type=int, required=True, help="how many branches")
    parser.add_argument("--work-dir", metavar="NEW", required=True, help="where the new run goes")
    parser.common("--data", "--overwrite", "--device")
    return parser.run(prune, argv)


if __name__ == "__main__":
    raise SystemExit(main())
