"""A branched ensemble behind the feature interface."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from qd4v_core.models.ensemble import Ensemble, Spec, branch_names
from qd4v_core.models.features import FeatureExtractor, Level, Member, Normalisation, Stage

_MAP = " as a map"


class _Branches(FeatureExtractor):
    """A trunk, and the stages of some branches. Segmenters and detectors store no more."""

    spec: Spec

    def __init__(self, spec: Spec, info: list[Member], divisor: int, **parts: nn.Module) -> None:
        super().__init__()
        self.spec, self.feature_info, self.size_divisor = spec, info, divisor
        self.inputs = {"image": Normalisation(spec.preprocessing.mean, spec.preprocessing.std)}
        self._modules.update(parts)
        self.train_only([])

    def _own_stages(self) -> list[Any]:
        return list(self.get_submodule("branches").children())

    def stages(self) -> list[Stage]:
        trunk: Any = self.trunk
        readers: Any = self.readers
        found = {}
        for member, own in zip(self.names, self._own_stages(), strict=True):
            for depth, module in enumerate([trunk.stem, *trunk.stages, *own]):
                name = _name(self.spec, member, depth)
                source = _name(self.spec, member, depth - 1) if depth else "image"
                in_trunk = depth < self.spec.branch_stage
                found[name] = Stage(name, source, depth, module, in_trunk)
                if depth and readers:
                    reader = readers[depth - 1]
                    found[name + _MAP] = Stage(name + _MAP, name, depth, reader, in_trunk)
        return list(found.values())

    def select(self, members: Sequence[int]) -> FeatureExtractor:
        parts = {name: self.get_submodule(name) for name in ("trunk", "readers")}
        parts["branches"] = nn.ModuleList(self._own_stages()[i] for i in members)
        info = [self.feature_info[i] for i in members]
        return _Branches(self.spec, info, self.size_divisor, **parts)


class BranchedExtractor(_Branches):
    """It takes over all of an ensemble's modules, under the names that they have there."""

    def __init__(self, ensemble: Ensemble) -> None:
        spec = ensemble.spec
        sizes = list(enumerate(zip(ensemble.channels, ensemble.strides, strict=True), 1))
        read = _MAP if ensemble.readers else ""
        info = []
        for name in branch_names(spec.num_members):
            levels = tuple(Level(_name(spec, name, i) + read, *x) for i, x in sizes)
            pooled = _name(spec, name, len(sizes))
            info.append(
                Member(name, levels, ensemble.width, pooled, pyramid=ensemble.family.pyramid)
            )
        super().__init__(spec, info, ensemble.size_divisor, **dict(ensemble.named_children()))

    def _whole_branches(self) -> list[Any]:
        return [*self.get_submodule("members").children(), self.baseline]

    def _own_stages(self) -> list[Any]:
        return [branch.stages for branch in self._whole_branches()]

    @property
    def pools(self) -> list[nn.Module]:
        return [branch.pool for branch in self._whole_branches()]

    def pool_of(self, member: int) -> nn.Module:
        return self.pools[member]


def _name(spec: Spec, member: str, depth: int) -> str:
    return f"{'trunk' if depth < spec.branch_stage else member}/{depth}"


def dilate(branch: nn.Module, factor: float) -> None:
    """Only where padding keeps a map's size, and never below 1."""
    for layer in branch.modules():
        if isinstance(layer, nn.Conv2d):
            reach = layer.kernel_size[0] // 2
            before = layer.dilation[0]
            if layer.kernel_size[0] % 2 and layer.padding == (reach * before,) * 2 and reach:
                after = max(1, int(before * factor))
                layer.dilation = (after, after)
                layer.padding = (reach * after, reach * after)
