"""A detector's checkpoints, laid out as Detectron2's checkpointer reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from qd4v_pretrain.core import runs
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.processes import Processes
from qd4v_pretrain.core.stopping import Stop
from qd4v_pretrain.core.storage import checkpoints
from qd4v_pretrain.core.storage.tensor_files import describe_faults, find_faults


def last_checkpoint(run: Path) -> Path | None:
    finished = run / runs.D2_MODEL
    return checkpoints.last_checkpoint(run) or (finished if finished.is_file() else None)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return checkpoints.read_checkpoint(path, "train-det")


def load_weights(model: nn.Module, checkpoint: Mapping[str, Any], path: Path) -> None:
    """Strictly, where Detectron2 would only warn."""
    if faults := find_faults(model.state_dict(), checkpoint.get("model", {})):
        raise InputError(
            f"{path} does not fit this detector: {describe_faults(faults)}. "
            "Use the config, backbone and classes that it was trained with."
        )
    model.load_state_dict(checkpoint["model"])


class CheckpointHook(HookBase):
    """For every process, so that all stop at the same step. The first writes."""

    def __init__(self, model: Any, keeper: checkpoints.Keeper, period: int, stop: Stop) -> None:
        self.model, self.keeper, self.period, self.stop = model, keeper, period, stop

    def after_step(self) -> None:
        trainer, main = self.trainer, comm.is_main_process()
        self.keeper.accept()
        final = trainer.iter + 1 == trainer.max_iter
        stopping = self.stop.poll(Processes.current(self.model.device))
        if final and not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise FloatingPointError
        if main and (final or stopping or (trainer.iter + 1) % self.period == 0):
            state = {"model": self.model.state_dict(), "trainer": trainer.state_dict()}
            self.keeper.save(f"model_{trainer.iter:07d}.pth", {**state, "iteration": trainer.iter})
        if final:
            self.keeper.accept()
