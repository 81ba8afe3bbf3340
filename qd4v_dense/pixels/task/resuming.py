"""What a resumed segmenter has to share with the run that it goes on from."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.errors import InputError, require
from qd4v_core.pipeline.task import Options, Resumed
from qd4v_core.settings import flatten
from qd4v_core.storage.checkpoints import read_checkpoint
from qd4v_core.storage.tensor_files import checksum, describe_faults, find_faults, load_strictly
from qd4v_dense.pixels.task.plugin import uses_solver
from qd4v_dense.pixels.task.store import Configured

_SECTIONS = ("model", "train_cfg", "train_dataloader")
_OF_SGD = ("optim_wrapper", "param_scheduler")
# These say where things are or how to do the work.
_FREE = ("model.backbone.source", "model.backbone.spec", "model.backbone.detail", "train_cfg.val_")
# Under SGD, from a checkpoint.
_MAY_CHANGE = (
    *("optim_wrapper.optimizer.lr", "optim_wrapper.clip_grad", "optim_wrapper.type"),
    *("optim_wrapper.dtype", "model.backbone.amp", "param_scheduler"),
    *("train_cfg.max_iters", "train_cfg.max_epochs"),
)


def identify(segmenter: Configured) -> dict[str, Any]:
    """Ask before training, which may change the backbone."""
    cfg, survey = segmenter.cfg, segmenter.survey
    assert survey is not None
    names = _SECTIONS if uses_solver(cfg) else _SECTIONS + _OF_SGD
    sections = json.loads(json.dumps({name: cfg.get(name) for name in names}, default=str))
    loader = sections["train_dataloader"]
    sections["train_dataloader"] = {x: loader.get(x) for x in ("batch_size", "sampler")}
    sections["train_dataloader"]["dataset.pipeline"] = steps = loader["dataset"].get("pipeline")
    for step in steps or ():
        step.pop("learnt", None)  # the sizing follows from the images, and from whole_scenes
    if cfg.get("whole_scenes") is not None:
        sections["whole_scenes"] = cfg["whole_scenes"]
    return {
        **{key: value for key, value in flatten(sections).items() if not key.startswith(_FREE)},
        "the checksum of the backbone": checksum(segmenter.model.backbone.state_dict(), {}),
        "the seed": cfg["randomness"]["seed"],
        "the classes": list(survey.labels.classes),
        "the digest of the images and masks": survey.digest,
    }


def resume(segmenter: Configured, identity: Options, resumed: Resumed) -> Configured:
    """With SGD's last checkpoint, or else with the weights and the record of a finished run."""
    if (path := resumed.checkpoints.last()) is None:
        if (finished := resumed.finished) is None:
            return segmenter
        load_strictly(segmenter.model, finished.tensors, Path(runs.MODEL))
        return replace(segmenter, record=finished.header["record"])
    stored = read_checkpoint(path, "train-seg")
    resumed.require_same(stored["qd4v"]["identity"], identity, _MAY_CHANGE)
    if faults := find_faults(segmenter.model.state_dict(), stored["state_dict"]):
        raise InputError(
            f"{path} was trained with another backbone or head: {describe_faults(faults)}. "
            "Resume with the flags that started it, or pass --overwrite."
        )
    for key, counter in (("max_iters", "iter"), ("max_epochs", "epoch")):
        most, done = segmenter.cfg["train_cfg"].get(key), stored["meta"][counter]
        require(most is None or done <= most, f"train_cfg.{key}", most, f"at least the {done} done")
    return replace(segmenter, checkpoint=stored)
