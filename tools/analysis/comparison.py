"""``qd4v compare``."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.storage.outputs import Outputs
from qd4v_tools.analysis.results import read_result
from qd4v_tools.analysis.tables import Table


def compare_runs(
    named: Sequence[str], out: Path | None, invariance: Path | None, overwrite: bool
) -> str:
    results = [read_result(text) for text in dict.fromkeys(named)]
    table = Table(results)
    texts = {"table.md": table.markdown(), "table.csv": table.csv(), "table.tex": table.latex()}
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    if invariance is not None:
        from qd4v_tools.analysis.preferences import preferences

        if out is None:
            raise InputError("--invariance makes a plot. Pass --out, to say where.")
        files.update(preferences(results, invariance))
    log.info(texts["table.md"])
    if out is not None:
        _write(files, out, overwrite)
    return texts["table.md"]


def _write(files: Mapping[str, bytes], out: Path, overwrite: bool) -> None:
    for name in files:
        if (out / name).exists() and not overwrite:
            raise InputError(f"{out / name} exists. Choose another --out, or pass --overwrite.")
    with Outputs(out, files) as folder:
        for name, content in files.items():
            folder.write(name, content)
    log.info(f"Wrote {', '.join(files)} to {out}.")
