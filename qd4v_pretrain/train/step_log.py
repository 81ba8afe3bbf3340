"""Records each step: in ``steps.jsonl``, for TensorBoard, and on the progress bar."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.progress import bar, log
from qd4v_core.storage.ownership import claim, claiming_new


def read_steps(run: Path) -> list[dict[str, float]]:
    """The last line of a killed run may be cut off, and is left out."""
    path, records = run / runs.STEPS, []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            break
    return records


@contextmanager
def step_log(run: Path, done: int, total: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Steps after `done` will be taken again, so their earlier records go."""
    kept = (record for record in read_steps(run) if record["step"] <= done)
    claim(run / runs.STEPS)
    runs.write_text(run / runs.STEPS, "".join(json.dumps(record) + "\n" for record in kept))
    with ExitStack() as stack:
        board = _tensorboard(run, done)
        if board is not None:
            stack.enter_context(closing(board))
        lines = stack.enter_context((run / runs.STEPS).open("a", buffering=1))
        shown = stack.enter_context(bar("Pre-training", total, done))

        def write(record: Mapping[str, float]) -> None:
            lines.write(json.dumps(record) + "\n")
            for name, value in record.items():
                if board is not None and name != "step":
                    board.add_scalar(name, value, record["step"])
            shown.set_postfix(loss=f"{record['loss']:.3f}", refresh=False)
            shown.update()

        yield write


def _tensorboard(run: Path, done: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        log.info("For TensorBoard's curves as well, run `pip install tensorboard`.")
        return None
    with claiming_new(run / runs.TENSORBOARD):
        return SummaryWriter(str(run / runs.TENSORBOARD), purge_step=done + 1 if done else None)
