"""Fitting in a runner: the solver as a loop or before SGD, and the fusion after it."""

import copy
from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner
from mmseg.registry import HOOKS, LOOPS
from torch import nn

from qd4v_core.errors import InputError
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import fit_fusion
from qd4v_dense.pixels.preferences import with_preferences
from qd4v_dense.pixels.solving import solve_heads
from qd4v_dense.seg.data.samples import views_in
from qd4v_dense.seg.held_out import carved_loaders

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
        seed, compute = runner.seed, model.compute
        settings, preferred = with_preferences(model, views, self.settings, seed, compute)
        record = solve_heads(model, *views, settings, seed, compute=compute)
        runner.message_hub.update_info(FIT_RECORD, {**record, "preferences": preferred})
        runner.call_hook("after_train_epoch")
        self._epoch = self._iter = 1
        runner.call_hook("after_train")
        return runner.model


@HOOKS.register_module()
class QDSolverHook(Hook):
    """Solves the heads before the first iteration, unless weights have been loaded.

    It takes the fields of `SolverSettings`, and reads the training images as ``val_dataloader``
    reads its own. It never refits, since the fusion needs images that the heads have not seen.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = SolverSettings.of({**settings, "refit": False})

    def before_train(self, runner: Runner) -> None:
        if runner.iter or runner.cfg.get("load_from"):
            return
        carved = carved_loaders(runner)
        training = carved.training if carved else runner.cfg.train_dataloader
        loader = copy.deepcopy(runner.cfg.val_dataloader)
        loader.dataset = {**training.dataset, "pipeline": loader.dataset.pipeline}
        held_out = runner.build_dataloader(carved.held_out) if carved else runner.val_dataloader
        views = (views_in(runner.build_dataloader(loader)), views_in(held_out))
        model = unwrapped(runner.model)
        settings, _ = with_preferences(model, views, self.settings, runner.seed)
        solve_heads(model, *views, settings, runner.seed)


@HOOKS.register_module()
class QDFusionHook(Hook):
    """Fits the fusion and the class balance as SGD ends, in time for the last checkpoint.

    Args:
        dataloader: Held-out images. Left out, they are ``val_dataloader``'s if the test loader
            has others, and else a part of train, on which SGD then does not train.
    """

    def __init__(self, dataloader: Mapping[str, Any] | None = None) -> None:
        self.dataloader = dataloader

    def before_train(self, runner: Runner) -> None:
        loop = runner.train_loop
        if self.dataloader is not None or isinstance(loop, QDSolverLoop):
            return
        if (carved := carved_loaders(runner)) is None:
            return
        self.dataloader = carved.held_out
        by_rank = runner.cfg.get("randomness", {}).get("diff_rank_seed", False)
        loop.dataloader = runner.build_dataloader(carved.training, runner.seed, by_rank)
        if isinstance(loop, IterBasedTrainLoop):
            loop.dataloader_iterator = type(loop.dataloader_iterator)(loop.dataloader)
        runner.logger.info("A part of train is held out for the fusion, since val is reported on.")

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        if self.is_last_train_iter(runner):
            self._fit(runner, runner.iter + 1)

    def after_train(self, runner: Runner) -> None:
        """For a run that was stopped early."""
        fitted = runner.message_hub.runtime_info.get(FIT_RECORD, {}).get("iterations")
        if fitted != runner.iter and not isinstance(runner.train_loop, QDSolverLoop):
            self._fit(runner, runner.iter)

    def _fit(self, runner: Runner, iterations: int) -> None:
        given = self.dataloader
        loader = runner.val_dataloader if given is None else runner.build_dataloader(given)
        record = fit_fusion(unwrapped(runner.model), views_in(loader), runner.seed)
        record.update(method="sgd", iterations=iterations)
        runner.message_hub.update_info(FIT_RECORD, record)
