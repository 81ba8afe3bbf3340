"""The settings of `qd4v linear-eval` and `qd4v few-shot`. docs/readouts.md explains each."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from qd4v_pretrain.core.devices import choose_dtype
from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.data.decoding.bands import require_bands
from qd4v_pretrain.data.decoding.frames import DRAWN_ON
from qd4v_tools.readout.estimators import FUSIONS, PROTOCOLS

GRIDS = range(1, 8)
_CHOICES = {
    "protocol": tuple(PROTOCOLS),
    "task": ("auto", "classification", "regression"),
    "metric": ("auto", "top1", "mean_per_class", "R2", "PCK"),
    "drawn_on": DRAWN_ON,
    "view": ("auto", "centre", "whole"),
    "stages": ("auto", "last", "both"),
    "precision": ("auto", "float32", "bfloat16"),
    "fusion": ("auto", *FUSIONS),
    "method": ("probe", "finetune", "lp_ft"),
}
_LEAST = {
    **dict.fromkeys(("views", "batch_size", "epochs", "shots", "queries"), 1),
    **dict.fromkeys(("ways", "episodes", "draws"), 2),
}


@dataclass
class Settings:
    data: str | None = None
    backbone: str | None = None
    seed: int = 0
    protocol: str = "default"

    task: str = "auto"
    targets: list[str] = field(default_factory=list)
    metric: str = "auto"
    held_out: float = 0.2
    drawn_on: str = "auto"
    bands: list[int] | None = None
    shift: list[str] = field(default_factory=list)

    size: int | None = None
    view: str = "auto"
    views: int = 1
    stages: str = "auto"
    grid: int | None = None
    batch_size: int = 32
    precision: str = "auto"
    memory_gb: float = 4.0
    cache: str | None = "auto"

    fusion: str = "auto"
    fuse_baseline: bool = True
    refit: bool = True

    method: str = "probe"
    epochs: int = 5
    rates: list[float] = field(default_factory=lambda: [3e-5, 3e-4])

    ways: int = 5
    shots: int = 5
    queries: int = 15
    episodes: int = 2000
    share: float = 0.05
    draws: int = 20

    def __post_init__(self) -> None:
        def check(key: str, valid: bool, expected: str) -> None:
            require(valid, key, getattr(self, key), expected)

        for key, choices in _CHOICES.items():
            check(key, getattr(self, key) in choices, f"one of {', '.join(choices)}")
        for key, least in _LEAST.items():
            check(key, getattr(self, key) >= least, f"{least} or more")
        check("seed", 0 <= self.seed < 2**32, "from 0 to 2^32 - 1")
        require_bands("bands", self.bands)
        check("held_out", 0 < self.held_out <= 0.4, "above 0 and at most 0.4")
        check("share", 0 < self.share <= 1, "above 0 and at most 1")
        check("size", self.size is None or self.size >= 32, "32 or more")
        check("grid", self.grid is None or self.grid in GRIDS, f"from 1 to {GRIDS[-1]}")
        check("memory_gb", self.memory_gb > 0, "above zero")
        check("rates", bool(self.rates) and min(self.rates) > 0, "a list of rates above zero")
        if self.method != "probe":
            for key, allowed in (
                ("stages", ("auto", "last")),
                ("grid", (None, 1)),
                ("views", (1,)),
            ):
                check(key, getattr(self, key) in allowed, f"{allowed[-1]} for {self.method}")
            check(
                "fusion", not self.fusion.endswith("features"), f"of predictions for {self.method}"
            )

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

    def fused(self, outputs: int) -> list[int]:
        """Alone, the baseline is used regardless."""
        return list(range(outputs - (not self.fuse_baseline))) or [0]

    def named(self, key: str) -> str:
        if getattr(self, key) is None:
            raise InputError(f"No {key} is named. Pass --{key}, or set `{key}` in a config.")
        return getattr(self, key)
