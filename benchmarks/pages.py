"""Writes generated tables into the docs' pages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def write_between_markers(page: Path, name: str, content: str) -> None:
    """Replaces what lies from ``<!-- name -->`` to ``<!-- end -->``, or else adds it at the end."""
    block = f"<!-- {name} -->\n{content}\n<!-- end -->"
    text = page.read_text() if page.exists() else ""
    text, count = re.subn(f"<!-- {name} -->.*?<!-- end -->", lambda _: block, text, flags=re.S)
    partial = page.with_name(f".{page.name}")
    partial.write_text(text + f"{block}\n" * (not count))
    partial.replace(page)
