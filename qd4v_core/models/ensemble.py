"""The ensemble: one trunk, N members and the baseline."""

from __future__ import annotations

import copy
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_core.errors import InputError
from qd4v_core.models.families import family_of

DILATIONS = (0.5, 1, 2, 3, 4)
_USUAL_SIZE = 224
_READS_FILES = re.compile("pretrained|checkpoint_path|cache_dir")  # among timm's arguments


@dataclass(frozen=True)
class Preprocessing:
    """What the weights expect: RGB in [0, 1], less `mean`, over `std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int
    crop_fraction: float
    interpolation: str

    @classmethod
    def from_timm(cls, known: Mapping[str, Any]) -> Preprocessing:
        """Weights that trained below the usual size did so to save time, and are meant to be
        used at their test size. For the others, a larger test size is only an option. DINOv2
        ended its training on large images for the sake of dense tasks, and classifies at 224.
        """
        mean, std = (tuple(map(float, known[name])) for name in ("mean", "std"))
        size, fraction = int(known["input_size"][-1]), float(known["crop_pct"])
        if size < _USUAL_SIZE and known.get("test_input_size"):
            size = int(known["test_input_size"][-1])
            fraction = float(known.get("test_crop_pct") or fraction)
        if (
            known.get("fixed_input_size")
            and not known.get("num_classes")
            and size > 2 * _USUAL_SIZE
        ):
            size = _USUAL_SIZE
        return cls(mean, std, size, fraction, known["interpolation"])


@dataclass(frozen=True)
class Spec:
    """All that is known of an ensemble besides its tensors. Plain data, stored with them.

    `branch_stage` is the first of the four stages that is not shared. With `num_classes` 0 there
    is no classifier, and a contrastive `projector` with layers of these widths may stand in.
    `dilations` are factors for the first members, which a segmenter applies. `arguments` go to
    timm with the architecture. A ViT resamples its positions as timm does, or without `antialias`
    as transformers does. `licence` is that of the weights, if it is known.
    """

    architecture: str
    num_classes: int
    num_members: int
    preprocessing: Preprocessing
    origin: str
    recipe: dict[str, Any] = field(default_factory=dict)
    branch_stage: int = 4
    projector: tuple[int, ...] = ()
    dilations: tuple[float, ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    antialias: bool = True
    licence: str | None = None

    @property
    def label(self) -> str:
        """Tells ensembles of one backbone apart in a table, by a short hash of their recipes."""
        if not self.num_members:
            return self.origin
        digest = hashlib.sha256(json.dumps(self.recipe, sort_keys=True).encode()).hexdigest()[:4]
        return f"{self.origin} with {self.num_members} members ({digest})"

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Spec:
        steps = dict(data["preprocessing"])
        steps.update(mean=tuple(steps["mean"]), std=tuple(steps["std"]))
        nested = {"preprocessing": Preprocessing(**steps), "projector": tuple(data["projector"])}
        return cls(**{**data, **nested, "dilations": tuple(data.get("dilations", ()))})


class Trunk(nn.Module):
    def __init__(self, stem: nn.Module, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stem = stem
        self.stages = nn.ModuleList(stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, 3, H, W) to the map of each shared stage."""
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Branch(nn.Module):
    """The stages after the trunk, with their classifier: a member, or the baseline."""

    def __init__(self, stages: Sequence[nn.Module], pool: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.stages = nn.Sequential(*stages)
        self.pool = pool
        self.classifier = classifier

    def forward(self, shared: Tensor) -> Tensor:
        return self.stages(shared)


class Ensemble(nn.Module):
    """Its *branches* are the members and then the baseline, in that order everywhere.

    Only the members' parameters can train. Batch-norm statistics stay frozen, whatever
    ``train()`` is told.
    """

    def __init__(self, spec: Spec, model: nn.Module) -> None:
        """Split `model`, which the ensemble takes over. Each member starts as the baseline."""
        super().__init__()
        self.family = family_of(spec.architecture)
        parts = self.family.split(model)
        self.spec = spec
        self.channels, self.strides = parts.channels, parts.strides
        self.width, self.size_divisor = parts.width, parts.size_divisor
        self.min_size = parts.min_size
        self.pyramid = len(set(parts.strides)) > 1
        if not spec.antialias:
            parts.stem.antialias = False  # type: ignore[assignment]
        self.trunk = Trunk(parts.stem, parts.stages).requires_grad_(False)
        self.readers = nn.ModuleList(parts.readers).requires_grad_(False)
        self.members = nn.ModuleList()
        self.baseline = Branch([], parts.pool, parts.classifier).requires_grad_(False)
        if spec.projector:
            self.use_projector(spec.projector)
        self.branch(spec.num_members, spec.branch_stage)

    def branch(self, num_members: int, stage: int | None = None) -> None:
        """Replace the members by trainable copies of the baseline, from `stage` on."""
        stage = self.spec.branch_stage if stage is None else stage
        if stage not in (2, 3, 4):
            raise ValueError(f"no branch point at stage {stage}")
        if num_members and not self.family.can_branch:
            raise InputError(
                f"{self.spec.origin} cannot be branched into members: only ResNets, ConvNeXts and "
                "plain ViTs can. Pass one such as resnet18.a1_in1k. The other commands take this "
                "backbone as it is."
            )
        stages = [*self.trunk.stages, *self.baseline.stages]
        self.trunk.stages = nn.ModuleList(stages[: stage - 1])
        self.baseline.stages = nn.Sequential(*stages[stage - 1 :])
        copies = (copy.deepcopy(self.baseline) for _ in range(num_members))
        self.members = nn.ModuleList(copies).requires_grad_(True)
        self.spec = replace(self.spec, num_members=num_members, branch_stage=stage)
        self.eval()

    def use_projector(self, widths: Sequence[int]) -> None:
        """Put a random projector in the baseline's classifier's place. Branch afterwards."""
        layers: list[nn.Module] = []
        for before, after in pairwise([self.width, *widths]):
            layers += [nn.Linear(before, after), nn.ReLU()]
        projector = layers[0] if len(widths) == 1 else nn.Sequential(*layers[:-1])
        self.baseline.classifier = projector.requires_grad_(False)
        self.spec = replace(self.spec, num_classes=0, projector=tuple(widths))

    @property
    def branches(self) -> list[Branch]:
        return [branch for branch in (*self.members, self.baseline) if isinstance(branch, Branch)]

    def train(self, mode: bool = True) -> Ensemble:
        super().train(False)
        self.training = mode
        return self

    def normalise(self, images: Tensor) -> Tensor:
        """(..., 3, H, W) RGB in [0, 1] to what the trunk expects."""
        steps = self.spec.preprocessing
        mean, std = (images.new_tensor(v).view(3, 1, 1) for v in (steps.mean, steps.std))
        return (images - mean) / std

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The trunk's maps, and each branch's last map. The trunk runs once."""
        shared = self.trunk(images)
        return shared, [branch(shared[-1]) for branch in self.branches]

    def embed(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to pooled features (branches, B, D)."""
        _, maps = self(images)
        return torch.stack([out.pool(m) for out, m in zip(self.branches, maps, strict=True)])

    def classify(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to logits (branches, B, classes)."""
        pairs = zip(self.branches, self.embed(images), strict=True)
        return torch.stack([branch.classifier(features) for branch, features in pairs])


def blank_model(spec: Spec, output_stride: int = 32) -> nn.Module:
    """With random weights. An `output_stride` below 32 dilates the late stages."""
    family = family_of(spec.architecture)
    if loading := sorted(x for x in spec.arguments if _READS_FILES.search(x)):
        raise ValueError(f"its arguments for timm include {loading[0]}")
    arguments = {**spec.arguments, "num_classes": spec.num_classes}
    return family.create(spec.architecture, output_stride, **arguments)


def branch_names(num_members: int) -> list[str]:
    return [*(f"member {index}" for index in range(num_members)), "baseline"]
