"""The fast path as an mmengine training loop: one pass over the images, then a solver."""

from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import BaseLoop, Runner
from mmseg.registry import LOOPS
from torch import nn

from qd4v_core.errors import InputError
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import solve_heads
from qd4v_dense.seg.data.samples import views_in

FIT_RECORD = "qd4v_fit"  # in a runner's message hub


def unwrapped(model: Any) -> Any:
    return model.module if is_model_wrapper(model) else model


@LOOPS.register_module()
class QDSolverLoop(BaseLoop):
    """Fits a `QDSegmentor`'s heads on the training images, and all else on ``val_dataloader``.

    It takes the fields of `SolverSettings`. To hooks it is one epoch of one iteration, with no
    batch, so the iteration hooks are not called.
    """

    max_epochs = max_iters = 1

    def __init__(self, runner: Runner, dataloader: Any, **settings: Any) -> None:
        super().__init__(runner, dataloader)
        self.settings = SolverSettings.of(settings)
        self._epoch = self._iter = 0
        if runner.val_loop is None:
            raise InputError("QDSolverLoop needs a val_dataloader of held-out images.")

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def iter(self) -> int:
        return self._iter

    def run(self) -> nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        model = unwrapped(runner.model)
        views = (views_in(self.dataloader), views_in(runner.val_dataloader))
        record = solve_heads(model, *views, self.settings, runner.seed, compute=model.compute)
        runner.message_hub.update_info(FIT_RECORD, record)
        runner.call_hook("after_train_epoch")
        self._epoch = self._iter = 1
        runner.call_hook("after_train")
        return runner.model
