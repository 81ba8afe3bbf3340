"""The settings of a pre-training run. docs/pretraining.md explains each."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from qd4v_pretrain.augment.transforms import read_transforms
from qd4v_pretrain.core.errors import require
from qd4v_pretrain.data.decoding.bands import require_bands
from qd4v_pretrain.measure.targets import read_targets
from qd4v_pretrain.models.ensemble import DILATIONS

_CHOICES: dict[str, tuple[Any, ...]] = {
    "branch_stage": (2, 3, 4),
    "batch_norm": ("frozen", "batch", "auto"),
    "objective": ("distill", "supervised", "moco"),
    "diversity": ("targets", "pairwise", "predictions", "none"),
    "phenotype": ("pooled", "dense"),
    "optimiser": ("adamw", "sgd"),
    "updates": ("whitened", "relative", "plain"),
    "precision": ("auto", "float32", "bfloat16", "float16", "mixed"),
}
_POSITIVE = (
    *("classes", "members", "temperature", "moco_queue", "moco_temperature", "steps", "epochs"),
    *("accumulate", "min_crop", "reuse", "rate"),
)
_SHARES = (
    "label_smoothing",
    "moco_momentum",
    "spread",
    "min_crop",
    "warmup",
    "average",
    "pull_back",
)


@dataclass
class Recipe:
    data: str | None = None
    backbone: str | None = None
    seed: int = 0
    classes: int | None = None
    class_list: str | None = None
    check_pictures: bool = True
    bands: list[int] | None = None

    members: int = 3
    branch_stage: int = 4
    dilations: list[float] = field(default_factory=lambda: [3, 0.5, 2])
    batch_norm: str = "frozen"
    train_classifier: bool = False
    nudge: float = 0.002

    objective: str = "distill"
    quality_weight: float = 0.9
    label_smoothing: float = 0.1
    logit_weight: float = 1.0
    temperature: float = 1.0
    map_weight: float = 8.0
    closeness: list[float] = field(default_factory=lambda: [1, 0.125, 1])
    moco_queue: int = 65536
    moco_momentum: float = 0.999
    moco_temperature: float = 0.2

    diversity: str = "targets"
    phenotype: str = "dense"
    diversity_weight: float = 50.0
    transforms: list[str] = field(default_factory=lambda: ["crop", "context", "jitter", "scale"])
    transforms_per_step: int = 2
    targets: list[Any] = field(default_factory=list)
    spread: float = 0.27

    steps: int | None = 150
    epochs: float | None = None
    batch_size: int = 16
    size: int = 128
    min_crop: float = 0.25
    reuse: int = 1

    optimiser: str = "adamw"
    rate: float = 0.005
    momentum: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0
    updates: str = "whitened"
    rank: int = 0
    warmup: float = 0.1
    average: float = 0.0
    pull_back: float = 0.25

    accumulate: int = 1
    precision: str = "auto"
    compile: bool = False
    workers: int | None = None
    keep_gb: float = 4.0
    save_seconds: float = 120.0
    report_pictures: int = 128

    def __post_init__(self) -> None:
        def check(name: str, condition: bool, expected: str) -> None:
            require(condition, name, getattr(self, name), expected)

        for name, value in vars(self).items():
            if isinstance(value, int | float):
                check(name, 0 <= value < math.inf, "zero or more")
                check(name, value > 0 or name not in _POSITIVE, "above zero")
                check(name, value <= 1 or name not in _SHARES, "between 0 and 1")
        for name, choices in _CHOICES.items():
            check(name, getattr(self, name) in choices, "one of " + ", ".join(map(str, choices)))
        for name in ("momentum", "beta2"):
            check(name, getattr(self, name) < 1, "below 1")
        for name in ("batch_size", "report_pictures"):
            check(name, getattr(self, name) >= 4, "4 or more, to be centred")
        require_bands("bands", self.bands)
        check("size", self.size >= 32, "32 or more")
        check("members", self.members <= 256, "256 or fewer")
        check("steps", (self.steps is None) != (self.epochs is None), "set, or else epochs")
        check("min_crop", self.min_crop < 1 or self.objective != "moco", "below 1 for moco's views")
        check(
            "targets", not self.targets or self.diversity == "targets", "empty for this diversity"
        )
        check("dilations", set(self.dilations) <= set(DILATIONS), f"a list from {DILATIONS}")
        shares = all(0 <= x <= 1 for x in self.closeness)
        check("closeness", shares, "a list of shares from 0 to 1")
        check("rank", not self.rank or self.updates != "plain", "0 with plain updates")
        transforms = read_transforms(self.transforms)
        read_targets(self.targets, transforms, self.members)
        if self.phenotype == "dense":  # which must undo each transform's geometry
            known = all(transform.kind != "other" for transform in transforms)
            check("transforms", known, "QD4V's own, or else set phenotype=pooled")

    @property
    def each_closeness(self) -> list[float]:
        return [*self.closeness, *[1.0] * self.members][: self.members]

    @property
    def needs_phenotypes(self) -> bool:
        return self.diversity in ("targets", "pairwise")
