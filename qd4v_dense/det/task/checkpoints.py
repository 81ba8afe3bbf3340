"""A detector's checkpoints, laid out as Detectron2's checkpointer reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from qd4v_core.errors import InputError
from qd4v_core.parallel.processes import Processes
from qd4v_core.stopping import Stop
from qd4v_core.storage import checkpoints
from qd4v_core.storage.tensor_files import describe_faults, find_faults
from qd4v_core.storage.upgrades import upgraded_detector_tensors
from qd4v_dense.det.rcnn import QDRCNN


def read_checkpoint(path: Path) -> dict[str, Any]:
    return checkpoints.read_checkpoint(path, "train-det", known_by="fusion.weights")


def load_weights(model: nn.Module, checkpoint: Mapping[str, Any], path: Path) -> None:
    """Strictly, where Detectron2 would only warn."""
    tensors = upgraded_detector_tensors(checkpoint.get("model", {}), model.state_dict())
    if faults := find_faults(model.state_dict(), tensors):
        raise InputError(
            f"{path} does not fit this detector: {describe_faults(faults)}. Pass its run's "
            "config.yaml as the config, and data with the classes that it was trained on."
        )
    model.load_state_dict(tensors)


class CheckpointHook(HookBase):
    """For every process, so that all stop at the same step. The first writes."""

    def __init__(self, model: QDRCNN, keeper: checkpoints.Keeper, period: int, stop: Stop) -> None:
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
