"""Times whole commands side by side, each in a process of its own with an empty feature cache."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
_TURN_SECONDS = 2


class Command(NamedTuple):
    """`words` follow ``qd4v``. `replaced` has dotted names, each with its stand-in as source."""

    words: Sequence[object]
    environment: Mapping[str, str] = {}
    replaced: Mapping[str, str] = {}


def seconds_of(commands: Sequence[Command]) -> list[float]:
    """The processes take turns, so that a drifting machine slows all alike."""
    with tempfile.TemporaryDirectory() as scratch:
        children, times = [], [0.0] * len(commands)
        for index, command in enumerate(commands):
            words = [sys.executable, "-c", _program(command.replaced), *map(str, command.words)]
            own = {**os.environ, **command.environment, "QD4V_CACHE": f"{scratch}/{index}"}
            # Elsewhere than in a checkout, which would be found before any other code.
            children.append(subprocess.Popen(words, stdout=sys.stderr, env=own, cwd=scratch))
            children[-1].send_signal(signal.SIGSTOP)
        while running := [i for i, child in enumerate(children) if child.poll() is None]:
            for index in running:
                start = time.perf_counter()
                children[index].send_signal(signal.SIGCONT)
                try:
                    children[index].wait(_TURN_SECONDS)
                except subprocess.TimeoutExpired:
                    children[index].send_signal(signal.SIGSTOP)
                times[index] += time.perf_counter() - start
    for command, child in zip(commands, children, strict=True):
        if child.returncode:
            raise SystemExit(f"qd4v {' '.join(map(str, command.words))} failed.")
    return times


def thin(source: Path, target: Path, every: int) -> None:
    """Links to every n-th image of each split's list, and to its labels."""
    lists = {x: x.read_text().splitlines()[::every] for x in source.rglob("*.txt")}
    lists = {x: lines for x, lines in lists.items() if x.stem in ("train", "val", "test")}
    stems = {Path(line.split()[0]).stem for lines in lists.values() for line in lines}
    for path in [*lists, *(x for x in source.rglob("*.*") if x.stem in stems)]:
        (own := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if path in lists:
            own.write_text("\n".join(lists[path]))
        else:
            own.symlink_to(path.resolve())


def _program(replaced: Mapping[str, str]) -> str:
    lines = ["import gc, sys", "from pkgutil import resolve_name as resolve"]
    lines += [f"sys.path.append({str(HERE)!r})"]
    lines += ["gc.set_threshold(100_000)"]  # as the command would have, before these imports
    for name, stand_in in replaced.items():
        module, _, attribute = name.rpartition(".")
        lines += [f"resolve({name!r})", f"resolve({module!r}).{attribute} = {stand_in}"]
    return "\n".join([*lines, "from qd4v_tools.cli import main", "sys.exit(main())"])
