"""What the benchmarks of docs/few-labels.md share. Each keeps its results in --out as it goes, so
the same command goes on where it stopped.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from suite import SETS, Pairs, lay_out, pairs_of

import qd4v
from qd4v_core.storage.ownership import make_folder, write_text


def parser_for(summary: str | None, name: str, sets: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=summary)
    parser.add_argument("--data", type=Path, required=True, help="holds dubai/, nyu/ and so on")
    parser.add_argument("--out", type=Path, default=Path("runs", name))
    parser.add_argument("--sets", nargs="+", default=list(sets))
    return parser


def every_pair(root: Path, name: str) -> Pairs:
    return [pair for split in ("train", "val", "test") for pair in pairs_of(root, name, split)]


def spaced(items: Sequence[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def train(name: str, splits: dict[str, Pairs], folder: Path, **flags: Any) -> dict[str, Any]:
    """A segmenter in ``run/``, on links to these images in ``data/``."""
    _, classes, ignored = SETS[name]
    lay_out(splits, classes, folder / "data")
    places: dict[str, Any] = {"data": folder / "data", "work_dir": folder / "run"}
    return qd4v.train_seg(**places, ignore_index=ignored, overwrite=True, **flags)


def kept(cell: Path, work: Callable[[], Any]) -> Any:
    if not (path := cell / "result.json").is_file():
        make_folder(cell)
        write_text(path, json.dumps(work(), indent=2))
    return json.loads(path.read_text())


def print_table(rows: Sequence[Sequence[object]]) -> None:
    lines = [[f"{x:.1f}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    for line in (lines[0], ["---"] * len(lines[0]), *lines[1:]):
        print(f"| {' | '.join(line)} |")
