"""Keep only the branches of a segmenter or a detector that did best together on held-out images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_core.progress import listening
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.modules import import_modules
from qd4v_tools.tasks import task_of


@listening()
def prune(
    run: PathLike,
    *,
    keep: int,
    work_dir: PathLike,
    data: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    imports: PathLike | Sequence[PathLike] | None = None,
) -> dict[str, Any]:
    """Write a smaller run to `work_dir`, score it, and give the contents of ``metrics.json``."""
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline import deriving

    import_modules(imports)
    task = task_of(Path(run), "prune")
    folder = None if data is None else Path(data)
    chosen_device = choose_device(device)
    return deriving.prune(task, Path(run), keep, Path(work_dir), folder, chosen_device, overwrite)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("prune", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run of train-seg or train-det")
    parser.add_argument("--keep", metavar="K", type=int, required=True, help="how many branches")
    parser.add_argument("--work-dir", metavar="NEW", required=True, help="where the new run goes")
    parser.common("--data", "--import", "--overwrite", "--device")
    return parser.run(prune, argv)


if __name__ == "__main__":
    raise SystemExit(main())
