"""The settings of `qd4v linear-eval` and `qd4v few-shot`. docs/readouts.md explains each."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from qd4v_core.data.decoding.bands import Bands, in_range, require_bands, require_range
from qd4v_core.data.decoding.frames import DRAWN_ON
from qd4v_core.data.roles import HELD_OUT_LIMITS, require_folds
from qd4v_core.data.split_records import BY_CONTENT, SPLIT_BY
from qd4v_core.devices import choose_dtype
from qd4v_core.errors import InputError, require
from qd4v_core.settings import SEED, setting, validated
from qd4v_tools.readout.estimators import FUSIONS, PROTOCOLS


@dataclass(frozen=True)
class Settings:
    data: str | None = None
    images: str | None = None
    backbone: str | list[str] | None = None
    seed: int = setting(0, **SEED)
    protocol: str = setting("default", choices=PROTOCOLS)

    task: str = setting("auto", choices=("auto", "classification", "regression"))
    targets: list[str] = setting([])
    metric: str = setting("auto", choices=("auto", "top1", "mean_per_class", "R2", "PCK"))
    held_out: float = setting(0.2, **HELD_OUT_LIMITS)
    split_by: str = setting(BY_CONTENT, choices=SPLIT_BY)
    groups: str | None = None
    folds: int | None = None
    drawn_on: str = setting("auto", choices=DRAWN_ON)
    bands: list[int] | None = None
    value_range: list[float] | None = None
    shift: list[str] = setting([])

    size: int | None = setting(None, ge=32)
    view: str = setting("auto", choices=("auto", "centre", "whole"))
    views: int = setting(1, ge=1)
    stages: str = setting("auto", choices=("auto", "last", "both"))
    grid: int | None = setting(None, ge=1, le=7)
    batch_size: int = setting(32, ge=1)
    precision: str = setting("auto", choices=("auto", "float32", "bfloat16"))
    memory_gb: float = setting(4.0, gt=0)
    cache: str | None = "auto"

    fusion: str = setting("auto", choices=("auto", *FUSIONS))
    fuse_baseline: bool = True
    refit: bool = True

    method: str = setting("probe", choices=("probe", "finetune", "lp_ft"))
    epochs: int = setting(5, ge=1)
    lrs: list[float] = setting([3e-5, 3e-4], gt=0)

    ways: int = setting(5, ge=2)
    shots: int = setting(5, ge=1)
    queries: int = setting(15, ge=1)
    episodes: int = setting(2000, ge=2)
    fraction: float = setting(0.05, gt=0, le=1)
    draws: int = setting(20, ge=2)

    def __post_init__(self) -> None:
        def check(key: str, valid: bool, expected: str) -> None:
            require(valid, key, getattr(self, key), expected)

        require_bands("bands", self.bands)
        require_range("value_range", self.value_range)
        check("lrs", bool(self.lrs), "a list of learning rates")
        require_folds("--folds", self.folds or 0)
        if self.method != "probe":
            check("folds", not self.folds, f"left out for {self.method}, which keeps no features")
            check("stages", self.stages != "both", f"last for {self.method}")
            check("grid", self.grid in (None, 1), f"1 for {self.method}")
            check("views", self.views == 1, f"1 for {self.method}")
            of_predictions = not self.fusion.endswith("features")
            check("fusion", of_predictions, f"of predictions for {self.method}")

    @property
    def bands_in_range(self) -> Bands | None:
        return in_range(self.bands, self.value_range)

    @property
    def published(self) -> bool:
        return self.protocol == "published"

    @property
    def fusion_method(self) -> str:
        return PROTOCOLS[self.protocol] if self.fusion == "auto" else self.fusion

    def dtype_on(self, device: torch.device) -> torch.dtype:
        """That of the backbone, as it extracts features."""
        exact = self.precision == "auto" and (self.published or self.method != "probe")
        return choose_dtype("float32" if exact else self.precision, device)

    def fused(self, branches: int) -> list[int]:
        """The baseline is the last branch. Alone, it is used regardless."""
        if self.fuse_baseline or branches == 1:
            return list(range(branches))
        return list(range(branches - 1))

    def named(self, key: str) -> str:
        if getattr(self, key) is None:
            raise InputError(f"No {key} is named. Pass --{key}, or set `{key}` in a config.")
        return getattr(self, key)


def stored_settings(config: Mapping[str, Any]) -> Settings:
    """Where to cache is the business of this machine, not of the one that wrote the run."""
    known = {entry.name: config[entry.name] for entry in fields(Settings) if entry.name in config}
    return validated(Settings, {**known, "cache": None if config["cache"] is None else "auto"})
