"""Saves SGD's state as plain data, and puts a runner back where it was.

mmengine's own checkpoints are pickles of its objects, and are not written whole or not at all.
"""

import itertools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mmengine
from mmengine.config import Config
from mmengine.dataset import InfiniteSampler
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmengine.utils import digit_version

from qd4v_core import runs
from qd4v_core.errors import InputError, require
from qd4v_core.parallel.processes import Processes
from qd4v_core.settings import flatten
from qd4v_core.stopping import Stop
from qd4v_core.storage import checkpoints
from qd4v_core.storage.tensor_files import checksum, describe_faults, find_faults
from qd4v_dense.pixels.passes import unwrapped
from qd4v_dense.seg.data.transforms import LOAD_IMAGE

_SECTIONS = ("model", "optim_wrapper", "param_scheduler", "train_cfg", "train_dataloader")
# These say where things are or how to do the work.
_FREE = ("model.backbone.source", "model.backbone.spec", "model.backbone.detail", "train_cfg.val_")
MAY_CHANGE = (
    *("optim_wrapper.optimizer.lr", "optim_wrapper.clip_grad", "optim_wrapper.type"),
    *("optim_wrapper.dtype", "model.backbone.amp", "param_scheduler"),
    *("train_cfg.max_iters", "train_cfg.max_epochs"),
)


def identify(cfg: Config, model: Any, digest: str) -> dict[str, Any]:
    """What a resumed run must share with the one it goes on from. Ask before training."""
    text = json.dumps({x: cfg.get(x) for x in _SECTIONS}, default=str)
    sections = json.loads(text.replace(LOAD_IMAGE[0], LOAD_IMAGE[1]))  # as first released
    loader = sections["train_dataloader"]
    sections["train_dataloader"] = {x: loader.get(x) for x in ("batch_size", "sampler")}
    sections["train_dataloader"]["dataset.pipeline"] = steps = loader["dataset"].get("pipeline")
    for step in steps or ():
        step.pop("learnt", None)  # the sizing follows from the images, and from this:
    if cfg.get("whole_scenes") is not None:
        sections["whole_scenes"] = cfg.whole_scenes
    return {
        **{key: value for key, value in flatten(sections).items() if not key.startswith(_FREE)},
        "the checksum of the backbone": checksum(model.backbone.state_dict(), {}),
        "the seed": cfg.randomness.seed,
        "the classes": list(cfg.dataset.classes),
        "the digest of the pictures and masks": digest,
    }


def resume_point(run: Path, cfg: Config, model: Any, identity: Mapping[str, Any]) -> Any:
    """The last checkpoint's contents, if there is one."""
    if (path := checkpoints.last_checkpoint(run)) is None:
        return None
    stored = checkpoints.read_checkpoint(path, "train-seg")
    runs.require_same(run, stored["qd4v"]["identity"], identity, MAY_CHANGE)
    if faults := find_faults(model.state_dict(), stored["state_dict"]):
        raise InputError(
            f"{path} was trained with another backbone or head: {describe_faults(faults)}. "
            "Resume with the flags that started it, or pass --overwrite."
        )
    for key, done in (("max_iters", "iter"), ("max_epochs", "epoch")):
        most, done = cfg.train_cfg.get(key), stored["meta"][done]
        require(most is None or done <= most, f"train_cfg.{key}", most, f"at least the {done} done")
    return stored


def restore(runner: Runner, stored: dict[str, Any]) -> None:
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

    def __init__(
        self, keeper: checkpoints.Keeper, interval: int, processes: Processes, stop: Stop
    ) -> None:
        self.keeper, self.interval, self.processes, self.stop = keeper, interval, processes, stop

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
