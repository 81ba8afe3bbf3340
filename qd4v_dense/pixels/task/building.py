"""Builds and tries the segmenter that is to be trained, and matches it with a run to resume."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.data.split_records import read_splits
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError, require
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Options, Resumed
from qd4v_core.progress import log
from qd4v_core.reporting.reports import CARVED
from qd4v_core.settings import checked, flatten
from qd4v_core.storage.checkpoints import read_checkpoint
from qd4v_core.storage.tensor_files import checksum, describe_faults, find_faults, load_strictly
from qd4v_dense.data.masks.data import fingerprint_masks
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.solving import capacities_of
from qd4v_dense.pixels.task.config import resolve, with_choices, with_sizing
from qd4v_dense.pixels.task.config_files import SHIPPED, Config, value_at
from qd4v_dense.pixels.task.data import Masks
from qd4v_dense.pixels.task.plugin import LOADERS, needs_plugin, plugin, uses_solver
from qd4v_dense.pixels.task.presets import choose
from qd4v_dense.pixels.task.reading import workers_of
from qd4v_dense.pixels.task.store import (
    Configured,
    Survey,
    build_model,
    config_in,
    read_segmenter,
    stored_config,
)
from qd4v_dense.pixels.task.vetting import vet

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


@dataclass(frozen=True)
class Written:
    """A config as it was read from `path`, with its options. Nothing changes it."""

    path: Path
    cfg: Config


def default_config(options: Options) -> Path:
    """A run that is started from keeps its kind of head."""
    if isinstance(start := options.get("load_from"), str) and "preset" not in options:
        header = read_segmenter(_model_file(start)).header
        if value_at(header, "config.model.decode_head.type") != "QDDetailHead":
            return SHIPPED / "folder_qd.py"
    return SHIPPED / "folder_detail.py"


def build_for_training(
    written: Written, data: Masks, survey: Survey, parts: Parts[Pair], processes: Processes
) -> Configured:
    cfg = with_choices(written.cfg, {"dataset.value_range": data.dataset["value_range"]})
    cfg = with_sizing(cfg, survey.profile.sizing)
    if cfg.get("preset"):
        named = value_at(cfg, "model.backbone.source") is not None
        twice = value_at(cfg, "model.backbone.twice")
        decoders = not named if twice is None else twice not in ((), [])
        cfg = with_choices(cfg, choose(cfg["preset"], survey.profile, named, decoders))
    start, tensors = _read_start(cfg, survey.labels, parts)
    cfg = resolve(cfg, data.layout, survey.labels, start)
    seed_torch(cfg["randomness"]["seed"])
    model = build_and_try(Written(written.path, cfg), parts, processes)
    if start is not None:
        if faults := find_faults(model.state_dict(), tensors):
            raise InputError(
                f"{cfg['load_from']} has other heads than this config: {describe_faults(faults)}. "
                "Set model.decode_head and model.fusion.method as in that run's config.py."
            )
        model.load_state_dict(tensors)
    return Configured(model, cfg, survey=survey)


def build_and_try(resolved: Written, parts: Parts[Pair], processes: Processes) -> Segmenter:
    """Training would meet the same errors later, and they would say nothing of the config."""
    cfg = resolved.cfg
    if needs_plugin(cfg):
        model: Segmenter = plugin().build_and_try(cfg, resolved.path, parts.fit, processes)
    else:
        model = build_model(cfg).eval()
        with torch.no_grad():
            model.fused(torch.zeros(1, 3, 64, 64))
    for key in LOADERS:
        workers_of(cfg, key)
        checked(f"{key}.batch_size", cfg[key].get("batch_size", 1), int, ge=1)
    if uses_solver(cfg):
        stages, expected = (
            model.backbone.settings.frozen_stages,
            "4 for the solver: fine-tuning needs SGD",
        )
        require(stages == 4, "model.backbone.frozen_stages", stages, expected)
        capacities_of(model, SolverSettings.of(cfg["train_cfg"]))
    vet(stored_config(cfg, model), resolved.path)
    return model


def _model_file(start: str) -> Path:
    return Path(start) if Path(start).is_file() else runs.model_file(Path(start))


def _read_start(
    cfg: Config, labels: Labels, parts: Parts[Pair]
) -> tuple[tuple[Path, Config] | None, Mapping[str, torch.Tensor]]:
    """``load_from`` may name a finished run. Gives its file with its config, and its weights."""
    if not cfg.get("load_from"):
        return None, {}
    path = _model_file(cfg["load_from"])
    stored = read_segmenter(path)
    earlier, record = config_in(stored, path), stored.header["record"]
    if list(earlier["dataset"]["classes"]) != list(labels.classes):
        raise InputError(f"{path} was fitted for other classes. Pass --backbone in its place.")
    log.info(f"The backbone and the heads start from {path}.")
    unrecorded = parts.report_split == CARVED and read_splits(path.parent) is None
    if unrecorded and record["report_fingerprint"] != fingerprint_masks(parts.report):
        raise InputError(
            f"{path} has no {runs.SPLITS} beside it, and reported on other images, so it may have "
            "been fitted on those that would be scored. Pass its whole run, or add a test split."
        )
    if record["fit"].get("refit") and not uses_solver(cfg):
        log.warning(
            "Its heads were refitted with the held-out images, so held-out scores will be a "
            "little high. The reported ones are not affected."
        )
    return (path, earlier), stored.tensors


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
