"""Unlike members behind the feature interface: several backbones, each at its own scales."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.models.ensemble import Preprocessing, Spec, branch_names
from qd4v_core.models.features import FeatureExtractor, Level, Member, Normalisation, Stage
from qd4v_core.models.windows import fitting_side

_DETAIL_LEVELS = 2


@dataclass(frozen=True)
class Sources:
    """Plain data. Each of `uses` is a network's position and a scale. A network that is used at
    several scales is stored once. `detail` is the one that lends its early levels to the ViTs,
    and with `context` the first ViT lends its last level to the others.
    """

    networks: tuple[Spec, ...]
    uses: tuple[tuple[int, float], ...]
    detail: int | None = None
    context: bool = False

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Sources:
        uses = tuple((int(network), float(scale)) for network, scale in data["uses"])
        return cls(
            tuple(map(Spec.from_dict, data["networks"])), uses, data["detail"], data["context"]
        )

    @property
    def origin(self) -> str:
        return " + ".join(at_scale(self.networks[i].origin, scale) for i, scale in self.uses)

    @property
    def label(self) -> str:
        return " + ".join(at_scale(self.networks[i].label, scale) for i, scale in self.uses)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.networks[0].preprocessing


def at_scale(name: str, scale: float) -> str:
    return name if scale == 1 else f"{name}@{scale:g}"


class Rescale(nn.Module):
    """To `scale` times each side, rounded up to a size that the network takes."""

    def __init__(self, scale: float, divisor: int, least: int) -> None:
        super().__init__()
        self.scale, self.divisor, self.least = scale, divisor, least

    def forward(self, images: Tensor) -> Tensor:
        # In whole numbers, so that an exported model rounds as torch does.
        sides = ((x * round(1000 * self.scale) + 500) // 1000 for x in images.shape[2:])
        size = [fitting_side(side, self.least, self.divisor) for side in sides]
        if (lot := int(1 / self.scale)) > 1:  # interpolation alone would skip pixels
            images = F.avg_pool2d(images, lot, ceil_mode=True, count_include_pad=False)
        if not torch.jit.is_tracing() and size == list(images.shape[2:]):
            return images
        return F.interpolate(images, size, mode="bilinear", align_corners=False)


class UnlikeExtractor(FeatureExtractor):
    """It keeps only the stages that its members read."""

    def __init__(
        self,
        spec: Sources,
        info: list[Member],
        stages: Sequence[Stage],
        inputs: dict[str, Normalisation],
        pools: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.spec, self.feature_info, self.inputs = spec, info, inputs
        self._stages = list(stages)
        read = {level.name for member in info for level in (*member.levels, *member.borrowed)}
        if pools:
            read.update(member.last for member in info)
        self._stages = self.stages_for(read)
        self.layers = nn.ModuleList(dict.fromkeys(stage.module for stage in self._stages))
        self.pools = nn.ModuleList(dict.fromkeys(pools))
        self.poolers = list(pools)
        self.train_only([])

    @property
    def licences(self) -> dict[str, str | None]:
        read = self.inputs_of(self._stages)
        used = (
            own for own, name in zip(self.spec.networks, self.inputs, strict=True) if name in read
        )
        return {own.origin: own.licence for own in used}

    def stages(self) -> list[Stage]:
        return self._stages

    def select(self, members: Sequence[int]) -> FeatureExtractor:
        info = [self.feature_info[i] for i in members]
        return UnlikeExtractor(self.spec, info, self._stages, self.inputs)


def combine(spec: Sources, networks: Sequence[FeatureExtractor]) -> UnlikeExtractor:
    """Every branch of every use is a member. The first one's own baseline is the baseline."""
    stages: dict[str, Stage] = {}
    inputs = {f"image {i}": network.normalisation for i, network in enumerate(networks)}

    def place(index: int, scale: float) -> list[Member]:
        """Adds the network's stages at this scale, and gives its members."""
        network = networks[index]
        prefix = f"{index}@{scale:g} "
        origin = at_scale(network.spec.origin, scale)
        resize = Rescale(scale, network.size_divisor, network.min_size)
        first = Stage("image", "", 0, resize, in_trunk=True, resizes=True)
        for stage in (first, *network.stages()):
            source = prefix + stage.source if stage.source else f"image {index}"
            stages.setdefault(
                prefix + stage.name, stage._replace(name=prefix + stage.name, source=source)
            )
        return [
            member._replace(
                levels=tuple(
                    Level(prefix + x.name, x.channels, x.stride if scale == 1 else x.stride / scale)
                    for x in member.levels
                ),
                pooled=prefix + member.last,
                source=f"{origin}, {member.name}" if len(network.names) > 1 else origin,
            )
            for member in network.feature_info
        ]

    pyramids = [use for use in spec.uses if networks[use[0]].feature_info[-1].pyramid]
    vits = [use for use in spec.uses if use not in pyramids]
    lenders = pyramids if spec.detail is None else [(spec.detail, 1.0)]
    detail = place(*lenders[0])[-1].levels[:_DETAIL_LEVELS] if lenders else ()
    context = place(*vits[0])[-1].levels[-1:] if spec.context and vits else ()
    found = [
        (member._replace(borrowed=context if member.pyramid else detail), pool)
        for index, scale in spec.uses
        for member, pool in zip(place(index, scale), networks[index].poolers, strict=True)
    ]
    baseline = len(networks[spec.uses[0][0]].names) - 1
    found.append(found.pop(baseline))
    names = branch_names(len(found) - 1)
    info = [member._replace(name=name) for (member, _), name in zip(found, names, strict=True)]
    return UnlikeExtractor(spec, info, list(stages.values()), inputs, [pool for _, pool in found])
