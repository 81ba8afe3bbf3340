"""Trains and scores a segmenter through mmengine's runner, so that a config's hooks are called."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import Runner
from torch import nn

from qd4v_core.data.parts import Parts
from qd4v_core.models.features import Compute
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.parallel.processes import Processes
from qd4v_core.parallel.shared_norm import share_batch_norms
from qd4v_core.pipeline.task import Record, Resources
from qd4v_core.progress import bar
from qd4v_core.stopping import stopping_cleanly
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.outcomes import Outcome
from qd4v_dense.pixels.task.config_files import copied, value_at
from qd4v_dense.pixels.task.plugin import uses_solver
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.seg.data.dataset import loader_of
from qd4v_dense.seg.hooks import FIT_RECORD
from qd4v_dense.seg.resuming import Saver, restore
from qd4v_dense.seg.segmentor import QDSegmentor, build_segmentor
from qd4v_dense.seg.tta import QDTTAModel


def train(
    segmenter: Configured, parts: Parts[Pair], resources: Resources[Outcome], compute: Compute
) -> Record:
    """`compute` gives the solver its maps. SGD sees other views at each step, and keeps none."""
    cfg, processes = copied(segmenter.cfg), resources.processes
    model: Any = segmenter.model
    model.tile = "auto"
    interval = value_at(cfg, "default_hooks.checkpoint.interval") or -1
    if uses_solver(cfg):
        model.compute = compute
    elif cfg.get("share_batch"):
        cfg["train_dataloader"]["batch_size"] //= processes.count
    cfg["resume"] = segmenter.checkpoint is not None
    pairs = {"fit": parts.fit, "held_out": parts.held_out}
    with ExitStack() as stack:
        runner = stack.enter_context(
            _open_runner(cfg, model, pairs, resources, segmenter.checkpoint)
        )
        if not uses_solver(cfg):
            keeper = resources.checkpoints.keeper(resources.identity)
            stop = stack.enter_context(stopping_cleanly())
            runner.register_hook(Saver(keeper, interval, processes, stop))
        runner.train()
        return dict(runner.message_hub.get_info(FIT_RECORD))


def score(
    segmenter: Configured,
    pairs: Sequence[Pair],
    resources: Resources[Outcome],
    compute: Compute,
    tta: bool,
) -> list[Outcome]:
    """Only the first process gets them."""
    cfg = copied(segmenter.cfg)
    model: Any = segmenter.model
    if not isinstance(model, QDSegmentor):
        model = build_segmentor(cfg).eval()
        model.load_state_dict(segmenter.model.state_dict())
    model.tile = "auto"
    model.compute = compute
    cfg.update(default_scope="mmseg", test_cfg={"type": "TestLoop"}, load_from=None)
    dataset = cfg["test_dataloader"]["dataset"]
    dataset["part"] = "report"
    if tta:
        dataset["pipeline"] = cfg["tta_pipeline"]
    scored = QDTTAModel(model) if tta else model
    with _open_runner(cfg, scored, {"report": pairs}, resources, training=False) as runner:
        metric = runner.test_evaluator.metrics[0]
        metric.keeps_masks = True
        runner.test_loop.dataloader = _ReadAhead(runner.test_loop.dataloader)
        runner.test()
    return [metric.outcomes[str(x.image)] for x in pairs] if resources.processes.main else []


@contextmanager
def _open_runner(
    settings: Mapping[str, Any],
    model: Any,
    pairs: Mapping[str, Sequence[Pair]],
    resources: Resources[Any],
    state: Any = None,
    training: bool = True,
) -> Iterator[Runner]:
    """Around a model that is built, and the `pairs` of each part. It trains on from `state`."""
    processes, device = resources.processes, resources.device
    folder, logs = resources.checkpoints.folder("mmengine"), ExitStack()

    class QDRunner(Runner):
        def build_model(self, _: Any) -> nn.Module:
            return model

        def wrap_model(self, _: Any, built: Any) -> nn.Module:
            built.to(device)
            if processes.count == 1 or uses_solver(settings) or not training:
                return built
            share_batch_norms(built, device)
            return MMDistributedDataParallel(
                built,
                device_ids=[device] if device.type == "cuda" else None,
                broadcast_buffers=False,
                # No loss reaches a branch that a joint head leaves out.
                find_unused_parameters=settings.get("find_unused_parameters")
                or built.fuser.settings.joint,
            )

        @staticmethod
        def build_dataloader(
            dataloader: Any, seed: int | None = None, *more: Any, **rest: Any
        ) -> Any:
            is_section = isinstance(dataloader, Mapping) and isinstance(
                dataloader["dataset"], Mapping
            )
            if is_section and (part := dataloader["dataset"].get("part")) in pairs:
                return loader_of(dataloader, pairs[part], seed, *more, **rest)
            return Runner.build_dataloader(dataloader, seed, *more, **rest)

        def build_logger(self, log_level: str = "INFO", **_: Any) -> MMLogger:
            logger = MMLogger.get_instance(self.experiment_name, log_level=log_level)
            for handler in logger.handlers:
                handler.setLevel(logging.ERROR)
            if processes.main:
                logs.enter_context(resources.checkpoints.logging(logger))
            return logger

        def load_or_resume(self) -> None:
            if state is None:
                with redirect_stdout(io.StringIO()):
                    super().load_or_resume()
            elif not self._has_loaded:  # type: ignore[has-type]
                restore(self, state)
                self._has_loaded = True

        def _log_env(self, env_cfg: Any) -> None:
            """With the whole config, which the log needs only once."""
            if training:
                super()._log_env(env_cfg)

        def dump_config(self) -> None:
            """The run has its own copy."""

    cfg = Config(dict(settings), format_python_code=False)  # formatting it takes seconds
    cfg.work_dir = str(folder.path)
    cfg.merge_from_dict({"default_hooks.checkpoint": None})  # a `Saver` takes its place
    # mmengine keeps one logger, message hub and visualiser for each name, and names a run by the
    # second.
    cfg.experiment_name = f"qd4v{len(MMLogger._instance_dict)}"
    if cfg.get("visualizer"):
        cfg.visualizer.name = cfg.experiment_name
    cfg.launcher = "pytorch" if processes.count > 1 else "none"
    with logs:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The draw is False")
            runner = QDRunner.from_cfg(cfg)
        runner.register_hook(_Watch(processes), "ABOVE_NORMAL")
        if processes.main:
            # mmengine makes these when it first has something to put in them.
            stamp = runner.timestamp
            scalars = (
                f"vis_data/{name}" for name in (f"{stamp}.json", "scalars.json", "config.py")
            )
            folder.claim(*(f"{stamp}/{name}" for name in (f"{stamp}.json", *scalars)))
            logs.enter_context(folder.claiming_new())
        yield runner


class _ReadAhead:
    """A loop's data loader, whose next images are decoded while the model works on one."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.dataset = loader.dataset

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
