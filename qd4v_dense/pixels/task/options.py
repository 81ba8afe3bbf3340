"""Refuses the misspelt keys of a segmentation config, which mmengine would take in silence."""

import difflib
from collections.abc import Mapping
from pathlib import Path

from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_core.settings import keys_of
from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.pixels import backbone
from qd4v_dense.pixels.decoders import HEADS, OTHER_KEYS
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.fusion import Fusion
from qd4v_dense.pixels.task.config_files import Config, value_at
from qd4v_dense.pixels.task.plugin import LOADERS, RUNNER_KEYS, STEPS, plugin, uses_solver

_TOP_KEYS = (
    *RUNNER_KEYS,
    *LOADERS,
    *("model", "dataset", "train_cfg", "randomness", "load_from", "resume", "work_dir"),
    *("launcher", "experiment_name", "find_unused_parameters", "share_batch", "tta_pipeline"),
    *("preset", "whole_scenes", "unlabelled"),
)
_MODEL_KEYS = (
    *("type", "backbone", "decode_head", "second_head", "neck", "auxiliary_head", "fusion"),
    *("data_preprocessor", "train_cfg", "test_cfg", "num_stages", "pretrained"),
)


def check_keys(path: Path, cfg: Config) -> None:
    for section, known in _own_sections(cfg).items():
        found = value_at(cfg, section) or {}
        require(isinstance(found, Mapping), section, found, "a dict of settings")
        for key in (key for key in found if key not in known):
            raise InputError(f"{path}: unknown setting {section}.{key}.{did_you_mean(key, known)}")


def _own_sections(cfg: Config) -> dict[str, list[str]]:
    sections = {
        "dataset": SETTINGS,
        "model": list(_MODEL_KEYS),
        "model.backbone": list(backbone.KEYS),
        "model.fusion": keys_of(Fusion),
    }
    for key, usual in (("model.decode_head", None), ("model.second_head", "QDConvHead")):
        if head := HEADS.get(str(value_at(cfg, f"{key}.type") or usual)):
            sections[key] = [*OTHER_KEYS, *keys_of(head)]
    if uses_solver(cfg):
        sections["train_cfg"] = ["type", *keys_of(SolverSettings)]
    return sections


def check_option(written: Config, cfg: Config, key: str) -> None:
    """`written` is `cfg` before any option."""
    parts = key.split(".")
    for depth, part in enumerate(parts):
        section = ".".join(parts[:depth])
        found, now = (value_at(x, section) if depth else x for x in (written, cfg))
        known = list(found) if isinstance(found, Mapping) else []
        if not isinstance(now, Mapping) or part in (*known, "type", "_delete_"):
            continue
        kind = now.get("type")
        closed = _own_sections(cfg).get(section, STEPS.get(str(kind)) or None)
        if not depth:
            closed = _TOP_KEYS
        if closed is None:
            # A builder may take keys that the class does not, so only a near miss is surely wrong.
            known += plugin().arguments_of(kind) if kind else []
            wrong = part not in known and bool(difflib.get_close_matches(part, known, cutoff=0.8))
        else:
            wrong = part not in closed
        if wrong:
            hint = did_you_mean(part, [*known, *(closed or [])])
            raise InputError(f"The option {key} names an unknown setting, '{part}'.{hint}")
