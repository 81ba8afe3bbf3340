"""Resolves a config against its data, and builds and tries the segmenter that is to be trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from qd4v_core import runs
from qd4v_core.data.parts import Parts
from qd4v_core.data.split_records import read_splits
from qd4v_core.devices import seed_torch
from qd4v_core.errors import InputError, require
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Options
from qd4v_core.progress import log
from qd4v_core.reporting.reports import CARVED
from qd4v_core.storage.tensor_files import describe_faults, find_faults
from qd4v_dense.data.masks.data import fingerprint_masks
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.passes import capacities_of
from qd4v_dense.pixels.segmenter import Segmenter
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
        cfg = with_choices(cfg, choose(cfg["preset"], survey.profile))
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
        model = plugin().build_and_try(cfg, resolved.path, parts.fit, processes)
    else:
        model = build_model(cfg).eval()
        with torch.no_grad():
            model.fused(torch.zeros(1, 3, 64, 64))
    for key in LOADERS:
        workers_of(cfg, key)
    if uses_solver(cfg):
        stages, expected = model.backbone.frozen_stages, "4 for the solver: fine-tuning needs SGD"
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
