"""Make a table of methods by tasks from finished runs, and plot which invariances tasks prefer."""

from collections.abc import Sequence
from pathlib import Path

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_tools.console import Parser, PathLike


def compare(
    runs: Sequence[PathLike],
    *,
    out: PathLike | None = None,
    invariance: PathLike | None = None,
    overwrite: bool = False,
) -> str:
    """Give the table as Markdown. With `out`, write it there as Markdown, CSV and LaTeX."""
    from qd4v_core.storage.outputs import Outputs
    from qd4v_tools.analysis.results import read_result
    from qd4v_tools.analysis.tables import Table

    results = [read_result(text) for text in dict.fromkeys(map(str, runs))]
    table = Table(results)
    texts = {"table.md": table.markdown(), "table.csv": table.csv(), "table.tex": table.latex()}
    files: dict[str, str | bytes] = dict(texts)
    if invariance is not None:
        from qd4v_tools.analysis.preferences import preferences

        if out is None:
            raise InputError("--invariance makes a plot. Pass --out, to say where.")
        files.update(preferences(results, Path(invariance)))
    log.info(texts["table.md"])
    if out is not None:
        for path in (Path(out, name) for name in files):
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists. Choose another --out, or pass --overwrite.")
        with Outputs(Path(out), files) as folder:
            for name, content in files.items():
                folder.write(name, content)
        log.info(f"Wrote {', '.join(files)} to {out}.")
    return texts["table.md"]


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
