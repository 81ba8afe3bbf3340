"""Make a table of methods by tasks from finished runs, and plot which invariances tasks prefer."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_tools.console import Parser, PathLike


def compare(
    runs: Sequence[PathLike],
    *,
    out: PathLike | None = None,
    invariance: PathLike | None = None,
    overwrite: bool = False,
) -> str:
    """Give the table as Markdown. With `out`, write it there as Markdown, CSV and LaTeX."""
    from qd4v_tools.analysis.comparison import compare_runs

    folder = None if out is None else Path(out)
    measured = None if invariance is None else Path(invariance)
    return compare_runs([str(run) for run in runs], folder, measured, overwrite)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", metavar="[METHOD=]RUN", nargs="+", help="runs of any task")
    parser.add_argument("--out", metavar="DIR", help="write table.md, table.csv and table.tex")
    parser.add_argument(
        "--invariance",
        metavar="RUN",
        help="the ensemble's pretrain or invariance run, for the plot",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace those files")
    return parser.run(compare, argv)


if __name__ == "__main__":
    raise SystemExit(main())
