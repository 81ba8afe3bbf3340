"""Records each step: in ``steps.jsonl``, for TensorBoard, and on the progress bar."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.progress import bar, log
from qd4v_core.storage.ownership import Folder
from qd4v_core.storage.upgrades import upgraded_results


def read_steps(run: Path) -> list[dict[str, float]]:
    """The last line of a killed run may be cut off, and is left out."""
    path = run / runs.STEPS
    records = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            records.append(upgraded_results(json.loads(line)))
        except ValueError:
            break
    return records


@contextmanager
def step_log(run: Folder, done: int, total: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Steps after `done` will be taken again, so their earlier records go."""
    kept = (record for record in read_steps(run.path) if record["step"] <= done)
    run.claim(runs.STEPS)
    run.write(runs.STEPS, "".join(json.dumps(record) + "\n" for record in kept))
    with ExitStack() as stack:
        board = _tensorboard(run, done)
        if board is not None:
            stack.enter_context(closing(board))
        lines = stack.enter_context((run.path / runs.STEPS).open("a", buffering=1))
        shown = stack.enter_context(bar("Pre-training", total, done))

        def write(record: Mapping[str, float]) -> None:
            lines.write(json.dumps(record) + "\n")
            for name, value in record.items():
                if board is not None and name != "step":
                    board.add_scalar(name, value, record["step"])
            shown.set_postfix(loss=f"{record['loss']:.3f}", refresh=False)
            shown.update()

        yield write


def _tensorboard(run: Folder, done: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        log.info("For TensorBoard's curves as well, run `pip install tensorboard`.")
        return None
    events = run.subfolder(runs.TENSORBOARD)
    with events.claiming_new():
        return SummaryWriter(str(events.path), purge_step=done + 1 if done else None)
