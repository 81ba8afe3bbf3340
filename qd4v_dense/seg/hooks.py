"""Hooks: the fusion that follows SGD, and progress on the console."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from qd4v_dense.grids import cell_grid, resize
from qd4v_dense.seg.loop import FIT_RECORD, QDSolverLoop, labelled_maps
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import bar


@HOOKS.register_module()
class QDFusionHook(Hook):
    """When SGD ends, fits the fusion and the class balance on ``val_dataloader``."""

    @torch.no_grad()
    def after_train(self, runner: Runner) -> None:
        if isinstance(runner.train_loop, QDSolverLoop):
            return
        head = runner.model.eval().decode_head
        calibration = head.calibration()
        for maps, counts in labelled_maps(
            runner.model, runner.val_dataloader, "Fitting the fusion"
        ):
            logits = resize(torch.cat(head.heads(maps)), cell_grid(maps[0]))
            calibration.add(logits.flatten(2).transpose(1, 2), counts)
        record = {"method": "sgd", "iterations": runner.iter, "balance": calibration.apply()}
        runner.message_hub.update_info(FIT_RECORD, record)


class ProgressHook(Hook):
    """Draws bars in place of mmengine's log lines, and stops on a loss that is not finite."""

    def __init__(self) -> None:
        self.bars: dict[str, Any] = {}

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not outputs["loss"].isfinite():
            raise InputError(
                f"The loss became {outputs['loss'].item()} at iteration {runner.iter + 1}. "
                "Lower optim_wrapper.optimizer.lr. Any earlier checkpoint has been kept."
            )
        self._advance("Training", runner.iter, runner.max_iters)

    def after_val_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self._advance("Scoring held-out pictures", batch_idx, len(runner.val_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self._advance("Scoring", batch_idx, len(runner.test_dataloader))

    def _advance(self, label: str, done: int, total: int) -> None:
        if label not in self.bars:
            self.bars[label] = bar(label, total, done)
        self.bars[label].update()
        if done + 1 == total:
            self.bars.pop(label).close()
