"""The settings of a pre-training run. docs/pretraining.md explains each."""

from dataclasses import dataclass
from typing import Any

from qd4v_core.data.decoding.bands import require_bands, require_range
from qd4v_core.data.split_records import AS_PUBLISHED, BY_CONTENT, BY_NAME
from qd4v_core.errors import require
from qd4v_core.models.ensemble import DILATIONS
from qd4v_core.settings import FRACTION, setting
from qd4v_pretrain.augment.transforms import read_transforms
from qd4v_pretrain.measure.targets import read_targets, with_wished_transforms

_RANK = 32
_CENTRED = {"ge": 4, "why": ", to be centred"}


@dataclass(frozen=True)
class Recipe:
    data: str | None = None
    images: str | None = None
    masks: str | None = None
    backbone: str | None = None
    seed: int = setting(0, ge=0)
    classes: int | None = setting(None, gt=0)
    class_list: str | None = None
    check_images: bool = True
    bands: list[int] | None = None
    value_range: list[float] | None = None
    split_by: str = setting(BY_CONTENT, choices=(BY_CONTENT, BY_NAME, AS_PUBLISHED))

    members: int = setting(3, gt=0, le=256)
    branch_stage: int = setting(4, ge=2, le=4)
    dilations: list[float] = setting([3, 0.5, 2])
    batch_norm: str = setting("frozen", choices=("frozen", "batch", "auto"))
    train_classifier: bool = False
    nudge: float = setting(0.002, ge=0)

    objective: str = setting("distill", choices=("distill", "supervised", "moco"))
    quality_weight: float = setting(0.9, ge=0)
    label_smoothing: float = setting(0.1, **FRACTION)
    logit_weight: float = setting(1.0, ge=0)
    temperature: float = setting(1.0, gt=0)
    map_weight: float = setting(8.0, ge=0)
    feature_weight: float = setting(4.0, ge=0)
    closeness: list[float] = setting([], **FRACTION)
    moco_queue: int = setting(65536, gt=0)
    moco_momentum: float = setting(0.999, **FRACTION)
    moco_temperature: float = setting(0.2, gt=0)

    diversity: str = setting("targets", choices=("targets", "pairwise", "predictions", "none"))
    phenotype: str = setting("pooled", choices=("pooled", "dense"))
    diversity_weight: float = setting(50.0, ge=0)
    transforms: list[str] = setting(["hue", "flip", "grey", "vflip", "crop"])
    transforms_per_step: int = setting(2, ge=0)
    targets: list[Any] = setting([])
    roles: list[list[str]] = setting([["colour"], ["detail", "crop"], ["flip", "vflip"], []])
    spread: float = setting(0.35, **FRACTION)

    steps: int | None = setting(180, gt=0)
    epochs: float | None = setting(None, gt=0)
    batch_size: int = setting(16, **_CENTRED)
    size: int = setting(112, ge=32)
    min_crop: float = setting(0.25, gt=0, le=1)
    reuse: int = setting(1, gt=0)

    optimiser: str = setting("adamw", choices=("adamw", "sgd"))
    lr: float = setting(0.012, gt=0)
    momentum: float = setting(0.9, ge=0, lt=1)
    beta2: float = setting(0.99, ge=0, lt=1)
    weight_decay: float = setting(0.0, ge=0)
    updates: str = setting("whitened", choices=("whitened", "relative", "plain"))
    rank: int | None = setting(None, ge=0)
    warmup: float = setting(0.1, **FRACTION)
    average: float = setting(0.0, **FRACTION)
    pull_back: float = setting(0.2, **FRACTION)

    accumulate: int = setting(1, gt=0)
    precision: str = setting("auto", choices=("auto", "float32", "bfloat16", "float16", "mixed"))
    compile: bool = False
    workers: int | None = setting(None, ge=0)
    keep_gb: float = setting(4.0, ge=0)
    save_seconds: float = setting(120.0, ge=0)
    report_images: int = setting(128, **_CENTRED)

    def __post_init__(self) -> None:
        def check(name: str, condition: bool, expected: str) -> None:
            require(condition, name, getattr(self, name), expected)

        require_bands("bands", self.bands)
        require_range("value_range", self.value_range)
        check("steps", (self.steps is None) != (self.epochs is None), "set, or else epochs")
        check("min_crop", self.min_crop < 1 or self.objective != "moco", "below 1 for moco's views")
        check(
            "targets", not self.targets or self.diversity == "targets", "empty for this diversity"
        )
        check("dilations", set(self.dilations) <= set(DILATIONS), f"a list from {DILATIONS}")
        check("rank", not self.rank or self.updates != "plain", "0 with plain updates")
        wished = with_wished_transforms(self.transforms, self.targets)
        object.__setattr__(self, "transforms", wished)
        transforms = read_transforms(self.transforms)
        read_targets(self.targets, transforms, self.members, self.roles)
        if self.phenotype == "dense":  # which must undo each transform's geometry
            known = all(transform.kind != "other" for transform in transforms)
            check("transforms", known, "QD4V's own, or else set phenotype=pooled")

    @property
    def update_rank(self) -> int:
        if self.rank is not None:
            return self.rank
        return 0 if self.updates == "plain" else _RANK

    @property
    def each_closeness(self) -> list[float]:
        given = self.closeness[: self.members]
        return given + [1.0] * (self.members - len(given))

    @property
    def needs_phenotypes(self) -> bool:
        return self.diversity in ("targets", "pairwise")
