"""mmengine's runner, on a chosen device and with its log kept off the console."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from torch import nn

from qd4v_dense.seg.hooks import ProgressHook


@contextmanager
def open_runner(
    cfg: Config, model: nn.Module, device: torch.device, log_file: Path
) -> Iterator[Runner]:
    """A runner for `cfg`, around a model that is already built."""

    class QDRunner(Runner):
        def build_model(self, _: Any) -> nn.Module:
            return model

        def wrap_model(self, _: Any, built: nn.Module) -> nn.Module:
            return built.to(device)

        def build_logger(self, log_level: str = "INFO", **_: Any) -> MMLogger:
            logger = super().build_logger(log_level, str(log_file))
            for handler in logger.handlers:
                if not isinstance(handler, logging.FileHandler):
                    handler.setLevel(logging.ERROR)
            return logger

        def dump_config(self) -> None:
            """The run has its own copy."""

    # mmengine keeps one logger and message hub for each name, and names a run by the second.
    cfg.experiment_name = f"qd4v{len(MMLogger._instance_dict)}"
    runner = QDRunner.from_cfg(cfg)
    runner.register_hook(ProgressHook())
    try:
        yield runner
    finally:
        for handler in list(runner.logger.handlers):
            if isinstance(handler, logging.FileHandler):
                runner.logger.removeHandler(handler)
                handler.close()
