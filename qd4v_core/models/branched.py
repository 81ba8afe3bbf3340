"""One network, or a branched ensemble, behind the feature interface."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from qd4v_core.models.defaults import TAKE_INT8
from qd4v_core.models.ensemble import Ensemble, Spec, branch_names
from qd4v_core.models.families import family_of
from qd4v_core.models.features import (
    DEEPEST,
    FeatureExtractor,
    Level,
    Member,
    Normalisation,
    Stage,
    is_worth_converting,
)
from qd4v_core.models.undivided import Pick

_MAP = " as a map"


class _Branches(FeatureExtractor):
    """A trunk, and the stages of some branches. Segmenters and detectors store no more.

    `own` has each member's stages after the trunk, and `parts` the modules by their stored names.
    """

    spec: Spec

    def __init__(
        self, spec: Spec, info: list[Member], divisor: int, own: Sequence[Any], **parts: Any
    ) -> None:
        super().__init__()
        self.spec, self.feature_info, self.size_divisor = spec, info, divisor
        self.inputs = {"image": Normalisation(spec.preprocessing.mean, spec.preprocessing.std)}
        self._own = list(own)
        self._modules.update(parts)
        self._converts = is_worth_converting([parts["trunk"], own[-1]])
        self._torch_wins_in = family_of(spec.architecture).torch_wins_in
        self.train_only([])

    def stages(self) -> list[Stage]:
        trunk: Any = self.trunk
        readers: Any = self.readers
        takes_int8 = self.spec.origin in TAKE_INT8 and not self.spec.num_members
        traits = (self._converts, takes_int8, self._torch_wins_in)
        found = {}
        for member, own in zip(self.names, self._own, strict=True):
            source = "image"
            for depth, module in enumerate([trunk.stem, *trunk.stages, *own]):
                name = _name(self.spec, member, depth)
                in_trunk = depth < self.spec.branch_stage
                found[name] = Stage(name, source, depth, module, in_trunk, *traits)
                if depth and readers:
                    found[name + _MAP] = Stage(
                        name + _MAP, name, depth, readers[depth - 1], in_trunk
                    )
                source = name
        return list(found.values())

    def select(self, members: Sequence[int]) -> FeatureExtractor:
        info = [self.feature_info[i] for i in members]
        own = [self._own[i] for i in members]
        parts = {"trunk": self.trunk, "readers": self.readers, "branches": nn.ModuleList(own)}
        return _Branches(self.spec, info, self.size_divisor, own, **parts)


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
            info.append(Member(name, levels, ensemble.width, pooled, pyramid=ensemble.pyramid))
        own = [branch.stages for branch in ensemble.branches]
        super().__init__(spec, info, ensemble.size_divisor, own, **dict(ensemble.named_children()))
        self.poolers = [branch.pool for branch in ensemble.branches]


class UndividedExtractor(FeatureExtractor):
    """One stage runs the whole network, and a small one after it picks out each map."""

    spec: Spec

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self.spec = spec = ensemble.spec
        self.network = ensemble.baseline.stages[-1]
        self.size_divisor, self.min_size = ensemble.size_divisor, ensemble.min_size
        self.inputs = {"image": Normalisation(spec.preprocessing.mean, spec.preprocessing.std)}
        sizes = enumerate(zip(ensemble.channels, ensemble.strides, strict=True), 1)
        levels = tuple(Level(f"baseline/{number}", *size) for number, size in sizes)
        pooled = "baseline/pooled"
        self.feature_info = [
            Member("baseline", levels, ensemble.width, pooled, pyramid=ensemble.pyramid)
        ]
        self.poolers = [nn.Identity()]
        converts = is_worth_converting([self.network])
        whole = Stage("baseline", "image", DEEPEST, self.network, False, converts)
        self._stages = [whole._replace(undivided=spec.origin)]
        for index, name in enumerate([*(level.name for level in levels), pooled]):
            self._stages.append(Stage(name, whole.name, DEEPEST, Pick(index), False))
        self.train_only([])

    def stages(self) -> list[Stage]:
        return self._stages

    def select(self, members: Sequence[int]) -> FeatureExtractor:
        """It has one member."""
        return self


def extractor_of(ensemble: Ensemble) -> FeatureExtractor:
    kind = BranchedExtractor if ensemble.family.can_branch else UndividedExtractor
    return kind(ensemble)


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
