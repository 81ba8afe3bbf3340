"""mmengine's runner, on a chosen device and with its log kept off the console."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmseg.registry import DATASETS
from torch import nn

from qd4v_core.parallel.prefetching import ahead
from qd4v_core.parallel.processes import Processes
from qd4v_core.parallel.shared_norm import share_batch_norms
from qd4v_core.progress import bar
from qd4v_core.storage.ownership import claim, claiming_new
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.task.options import uses_solver
from qd4v_dense.seg.running.resuming import restore


@contextmanager
def open_runner(
    cfg: Config, model: Any, processes: Processes, log_file: Path, state: Any = None
) -> Iterator[Runner]:
    """A runner for `cfg`, around a model that is already built. It trains on from `state`."""
    device = processes.device

    class QDRunner(Runner):
        def build_model(self, _: Any) -> nn.Module:
            return model

        def wrap_model(self, _: Any, built: Any) -> nn.Module:
            built.to(device)
            if processes.count == 1 or uses_solver(cfg):
                return built
            share_batch_norms(built, device)
            return MMDistributedDataParallel(
                built,
                device_ids=[device] if device.type == "cuda" else None,
                broadcast_buffers=False,
                # No loss reaches a branch that a joint head leaves out.
                find_unused_parameters=cfg.get("find_unused_parameters")
                or built.fuser.settings.joint,
            )

        def build_logger(self, log_level: str = "INFO", **_: Any) -> MMLogger:
            logger = super().build_logger(log_level, str(log_file))
            for handler in logger.handlers:
                if not isinstance(handler, logging.FileHandler):
                    handler.setLevel(logging.ERROR)
            return logger

        def load_or_resume(self) -> None:
            if state is None:
                with redirect_stdout(io.StringIO()):
                    super().load_or_resume()
            elif not self._has_loaded:  # type: ignore[has-type]
                restore(self, state)
                self._has_loaded = True

        def dump_config(self) -> None:
            """The run has its own copy."""

    cfg = Config(cfg.to_dict(), format_python_code=False)  # formatting it takes seconds
    # mmengine keeps one logger, message hub and visualiser for each name, and names a run by the
    # second.
    cfg.experiment_name = f"qd4v{len(MMLogger._instance_dict)}"
    if cfg.get("visualizer"):
        cfg.visualizer.name = cfg.experiment_name
    cfg.launcher = "pytorch" if processes.count > 1 else "none"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The draw is False")
        runner = QDRunner.from_cfg(cfg)
    runner.register_hook(_Watch(processes), "ABOVE_NORMAL")
    # mmengine makes these when it first has something to put in them.
    scalars = Path(runner.log_dir, "vis_data")
    stamped = f"{runner.timestamp}.json"
    claim(scalars.parent / stamped, *(scalars / x for x in (stamped, "scalars.json", "config.py")))
    try:
        with claiming_new(scalars):
            yield runner
    finally:
        for handler in list(runner.logger.handlers):
            if isinstance(handler, logging.FileHandler):
                runner.logger.removeHandler(handler)
                with suppress(OSError):
                    handler.close()


def loader_of(cfg: Config, key: str, pairs: Sequence[Pair]) -> Any:
    """The config's data loader `key`, with these images in place of its own."""
    with DefaultScope.overwrite_default_scope("mmseg"):
        dataset = DATASETS.build(cfg[key].dataset).of(pairs)
        return Runner.build_dataloader({**cfg[key], "dataset": dataset}, seed=0)


class ReadAhead:
    """A loop's data loader, whose next images are decoded while the model works on one."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.dataset = loader, loader.dataset

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return ahead(self.loader)


class _Watch(Hook):
    """Seeds each iteration, draws bars, and stops on a loss that is not finite."""

    def __init__(self, processes: Processes) -> None:
        self.processes = processes
        self.bars: dict[str, Any] = {}

    def before_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        """So that dropout in a resumed run is what it would have been."""
        turn = runner.iter * self.processes.count + self.processes.rank
        torch.manual_seed(runner.seed * 1_000_003 + turn)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loss = outputs["loss"].detach().clone()
        self.processes.all_reduce(loss)
        if not loss.isfinite():
            raise self.processes.mistake(
                f"The loss became {loss.item()} at iteration {runner.iter + 1}. "
                "Lower optim_wrapper.optimizer.lr. Then --resume goes on from the last good "
                "checkpoint, if there is one."
            )
        self._advance("Training", runner.iter, runner.max_iters)

    def after_val_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self._advance("Scoring held-out images", batch_idx, len(runner.val_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self._advance("Scoring", batch_idx, len(runner.test_dataloader))

    def _advance(self, label: str, done: int, total: int) -> None:
        if label not in self.bars:
            self.bars[label] = bar(label, total, done)
        self.bars[label].update()
        if done + 1 == total:
            self.bars.pop(label).close()
