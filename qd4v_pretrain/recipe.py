"""The settings of a pre-training run. docs/pretraining.md explains each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qd4v_pretrain.errors import InputError, did_you_mean, require

_CHOICES = {"objective": ("distill", "supervised"), "diversity": ("targets", "pairwise", "none")}
_POSITIVE = ("members", "steps", "rate", "temperature")


@dataclass
class Recipe:
    data: str | None = None
    backbone: str | None = None
    seed: int = 0

    members: int = 3
    objective: str = "distill"
    label_weight: float = 0.9
    label_smoothing: float = 0.1
    logit_weight: float = 0.3
    temperature: float = 1.0
    map_weight: float = 4.0

    diversity: str = "targets"
    diversity_weight: float = 30.0
    spread: float = 0.3
    nudge: float = 0.002

    steps: int = 150
    batch_size: int = 16
    size: int = 128
    min_crop: float = 0.35
    rate: float = 0.008
    whiten: bool = True
    warmup: float = 0.1
    workers: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float):
                require(math.isfinite(value) and value >= 0, name, value, "zero or more")
                require(value > 0 or name not in _POSITIVE, name, value, "above zero")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            require(value in choices, name, value, "one of " + ", ".join(choices))
        for name in ("label_smoothing", "spread", "min_crop", "warmup"):
            require(getattr(self, name) <= 1, name, getattr(self, name), "between 0 and 1")
        require(self.batch_size >= 4, "batch_size", self.batch_size, "4 or more, to be centred")
        require(self.size >= 32, "size", self.size, "32 or more")


def read_recipe(config: Path | None, options: Mapping[str, Any]) -> Recipe:
    """The defaults, overridden by a YAML file and then by `options`, whose values may be text."""
    layers: list[tuple[str, Any]] = [] if config is None else [(str(config), _read_yaml(config))]
    known = [entry.name for entry in fields(Recipe)]
    merged = OmegaConf.structured(Recipe)
    for place, layer in [*layers, ("--cfg-options", dict(options))]:
        for key in map(str, layer):
            if key not in known:
                raise InputError(f"{place}: unknown setting '{key}'.{did_you_mean(key, known)}")
        try:
            merged = OmegaConf.merge(merged, layer)
            OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{place}: the setting {error.full_key} is wrong. {cause}.") from None
    return cast(Recipe, OmegaConf.to_object(merged))


def _read_yaml(path: Path) -> DictConfig:
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Check the path, or leave it out.")
    try:
        layer = OmegaConf.load(path)
    except (yaml.YAMLError, OmegaConfBaseException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(layer, DictConfig):
        raise InputError(f"{path} must hold `key: value` lines, not a list.")
    return layer
