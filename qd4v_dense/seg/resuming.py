"""Saves SGD's state as plain data, and puts a runner back where it was.

mmengine's own checkpoints are pickles of its objects, and are not written whole or not at all.
"""

import itertools
import json
import warnings
from typing import Any

import mmengine
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.utils import digit_version

from qd4v_core.parallel.processes import Processes
from qd4v_core.stopping import Stop
from qd4v_core.storage.checkpoints import Keeper
from qd4v_dense.seg.hooks import unwrapped


def restore(runner: Runner, stored: Any) -> None:
    """The learning rates are the config's as it is now, so lowering one cures a divergence."""
    loop, wrapper = runner.train_loop, runner.optim_wrapper
    runner.call_hook("after_load_checkpoint", checkpoint=stored)
    unwrapped(runner.model).load_state_dict(stored["state_dict"])
    state = wrapper.state_dict()
    wrapper.load_state_dict(
        {**state, **{k: x for k, x in stored["optimizer"].items() if k in state}}
    )
    loop._epoch, loop._iter = stored["meta"]["epoch"], stored["meta"]["iter"]

    by_epoch = isinstance(loop, EpochBasedTrainLoop)
    schedulers = [x for x in runner.param_schedulers or [] if not hasattr(x, "need_val_args")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of")
        for done in range(1, loop.iter + 1):
            for scheduler in (x for x in schedulers if not x.by_epoch):
                scheduler.step()
            if by_epoch and done % len(loop.dataloader) == 0:
                for scheduler in (x for x in schedulers if x.by_epoch):
                    scheduler.step()
    if not by_epoch:
        _skip_batches(loop)


def _skip_batches(loop: Any) -> None:
    """Without reading them. OneDL's loop does so itself, and OpenMMLab's asks for each."""
    loader = loop.dataloader
    if isinstance(loader.sampler, InfiniteSampler) and not hasattr(loader.sampler, "skip"):
        done = loop.iter * loader.batch_size
        loader.sampler.indices = itertools.islice(loader.sampler._indices_of_rank(), done, None)
        asked = loop.iter * (digit_version(mmengine.__version__) >= digit_version("0.10.3"))
        loop.dataloader_iterator = itertools.chain(itertools.repeat(None, asked), loader)


class Saver(Hook):
    """In place of ``CheckpointHook``, in every process. The first writes."""

    priority = "VERY_LOW"

    def __init__(self, keeper: Keeper, interval: int, processes: Processes, stop: Stop) -> None:
        self.keeper = keeper
        self.interval = interval
        self.processes = processes
        self.stop = stop

    def after_train_iter(self, runner: Runner, batch_idx: int, **_: Any) -> None:
        self.keeper.accept()
        if runner.optim_wrapper.should_update():  # and not amid accumulated gradients
            stopping = self.stop.poll(self.processes)
            due = self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)
            if (stopping or due) and not isinstance(runner.train_loop, EpochBasedTrainLoop):
                self._save(runner, runner.epoch, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        due = self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)
        if due and isinstance(runner.train_loop, EpochBasedTrainLoop):
            self._save(runner, runner.epoch + 1, runner.iter)

    def after_train(self, runner: Runner) -> None:
        """The fusion has been fitted by now, which needs finite weights."""
        self.keeper.accept()

    def _save(self, runner: Runner, epoch: int, done: int) -> None:
        if self.processes.main:
            state = runner.optim_wrapper.state_dict()
            names = runner.train_dataloader.dataset.metainfo
            about = json.loads(json.dumps({key: names[key] for key in ("classes", "palette")}))
            checkpoint = {
                "meta": {"epoch": epoch, "iter": done, "dataset_meta": about},
                "state_dict": unwrapped(runner.model).state_dict(),
                "optimizer": {key: state[key] for key in ("state", "loss_scaler") if key in state},
            }
            runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
            self.keeper.save(f"iter_{done}.pth", checkpoint)
