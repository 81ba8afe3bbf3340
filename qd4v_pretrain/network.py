"""The ensemble: one trunk, N members and the baseline."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import timm
import torch
from torch import Tensor, nn

from qd4v_pretrain.architectures import Parts, require_supported, split


@dataclass(frozen=True)
class Preprocessing:
    """What the weights expect: RGB in [0, 1], less `mean`, over `std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int
    crop_fraction: float
    interpolation: str


@dataclass(frozen=True)
class Spec:
    """All that is known of an ensemble besides its tensors. Plain data, stored with them."""

    architecture: str
    num_classes: int
    num_members: int
    preprocessing: Preprocessing
    origin: str
    recipe: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Spec:
        steps = dict(data["preprocessing"])
        steps.update(mean=tuple(steps["mean"]), std=tuple(steps["std"]))
        return cls(**{**data, "preprocessing": Preprocessing(**steps)})


class Trunk(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.stem = parts.stem
        self.stages = nn.ModuleList(parts.stages[:-1])

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """(B, 3, H, W) to the map of each shared stage."""
        maps = [self.stem(pictures)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Branch(nn.Module):
    """A last stage with its classifier: a member, or the baseline."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.stage = parts.stages[-1]
        self.pool = parts.pool
        self.classifier = parts.classifier

    def forward(self, shared: Tensor) -> Tensor:
        return self.stage(shared)


class Ensemble(nn.Module):
    """Its *outputs* are the members and then the baseline, in that order everywhere.

    Only the members' parameters train. Batch-norm statistics are frozen throughout, whatever
    ``train()`` is told: a batch of transformed views would give the wrong ones.
    """

    def __init__(self, spec: Spec, model: nn.Module) -> None:
        """Split `model`, which the ensemble takes over. Each member starts as the baseline."""
        super().__init__()
        parts = split(model)
        self.spec = spec
        self.channels = parts.channels
        self.trunk = Trunk(parts).requires_grad_(False)
        self.members = nn.ModuleList()
        self.baseline = Branch(parts).requires_grad_(False)
        self.branch(spec.num_members)
        self.eval()

    @classmethod
    def blank(cls, spec: Spec, output_stride: int = 32) -> Ensemble:
        """With random weights. An `output_stride` below 32 dilates the late stages."""
        require_supported(spec.architecture)
        model = timm.create_model(
            spec.architecture, num_classes=spec.num_classes, output_stride=output_stride
        )
        return cls(spec, model)

    def branch(self, num_members: int) -> None:
        """Replace the members by trainable copies of the baseline."""
        copies = (copy.deepcopy(self.baseline) for _ in range(num_members))
        self.members = nn.ModuleList(copies).requires_grad_(True)
        self.spec = replace(self.spec, num_members=num_members)

    @property
    def outputs(self) -> list[Branch]:
        return [branch for branch in (*self.members, self.baseline) if isinstance(branch, Branch)]

    def train(self, mode: bool = True) -> Ensemble:
        super().train(False)
        self.training = mode
        return self

    def normalise(self, pictures: Tensor) -> Tensor:
        """(..., 3, H, W) RGB in [0, 1] to what the trunk expects."""
        steps = self.spec.preprocessing
        mean, std = (pictures.new_tensor(v).view(3, 1, 1) for v in (steps.mean, steps.std))
        return (pictures - mean) / std

    def forward(self, pictures: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The trunk's maps, and each output's last map. The trunk runs once."""
        shared = self.trunk(pictures)
        return shared, [output(shared[-1]) for output in self.outputs]

    def embed(self, pictures: Tensor) -> Tensor:
        """(B, 3, H, W) to pooled features (outputs, B, D)."""
        _, maps = self(pictures)
        return torch.stack([out.pool(m) for out, m in zip(self.outputs, maps, strict=True)])

    def classify(self, pictures: Tensor) -> Tensor:
        """(B, 3, H, W) to logits (outputs, B, classes)."""
        pairs = zip(self.outputs, self.embed(pictures), strict=True)
        return torch.stack([output.classifier(features) for output, features in pairs])


def output_names(num_members: int) -> list[str]:
    return [*(f"member {index}" for index in range(num_members)), "baseline"]
