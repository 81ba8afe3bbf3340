"""A detector's checkpoints, laid out as Detectron2's checkpointer reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.parallel.processes import Processes
from qd4v_core.stopping import Stop
from qd4v_core.storage import checkpoints
from qd4v_core.storage.tensor_files import describe_faults, find_faults


def last_checkpoint(run: Path) -> Path | None:
    finished = run / runs.D2_MODEL
    return checkpoints.last_checkpoint(run) or (finished if finished.is_file() else None)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return checkpoints.read_checkpoint(path, "train-det", known_by="fusion.weights")


def completed(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Before format 3 a fusion had none of these. A new `model`'s own values change nothing."""
    names = ("fusion.mask_weights", "fusion.keypoint_weights", "fusion.class_calibration")
    return {**{name: model.get_buffer(name) for name in names}, **tensors}


def load_weights(model: nn.Module, checkpoint: Mapping[str, Any], path: Path) -> None:
    """Strictly, where Detectron2 would only warn."""
    tensors = completed(checkpoint.get("model", {}), model)
    if faults := find_faults(model.state_dict(), tensors):
        raise InputError(
            f"{path} does not fit this detector: {describe_faults(faults)}. Pass its run's "
            "config.yaml as the config, and data with the classes that it was trained on."
        )
    model.load_state_dict(tensors)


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
