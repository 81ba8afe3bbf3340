"""``qd4v compare``."""

import re
from collections.abc import Sequence
from pathlib import Path

from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.storage.outputs import Outputs
from qd4v_core.storage.ownership import write_bytes
from qd4v_tools.analysis.results import read_result
from qd4v_tools.analysis.tables import Table

_BEGINNINGS = {
    "table.md": rb"\| Method \|.*\| Mean rank \|\n",
    "table.csv": rb"Method,.*,Mean rank\n",
    "table.tex": rb"\\begin\{tabular\}.*\n\\hline\nMethod & .* & Mean rank ",
    "preferences.csv": rb"Task,",
    "preferences.png": rb"(?s).{,64}Matplotlib",
}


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
    if out is not None:
        if not overwrite and (old := next((x for x in files if (out / x).exists()), None)):
            raise InputError(f"{out / old} exists. Choose another --out, or pass --overwrite.")
        with Outputs(out, files, familiar=_begins_as_ours):
            for name, content in files.items():
                write_bytes(out / name, content)
    log.info(texts["table.md"] + ("" if out is None else f"\nWrote {', '.join(files)} to {out}."))
    return texts["table.md"]


def _begins_as_ours(path: Path) -> bool:
    return re.match(_BEGINNINGS[path.name], path.read_bytes()) is not None
