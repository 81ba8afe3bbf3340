"""The feature interface: all that segmentation, detection and the readouts know of a backbone."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qd4v_core.devices import send, uses_openvino
from qd4v_core.errors import InputError
from qd4v_core.models.accel.folding import folded_copy
from qd4v_core.models.windows import stretched

Maps = dict[str, Tensor]  # by the name of the stage or the input that gave each
# `FeatureExtractor.compute`, or what stands in for it, such as a `Bank`'s `exact` or `rounded`.
Compute = Callable[["FeatureExtractor", Mapping[str, Tensor], Collection[str], torch.dtype], Maps]
E = TypeVar("E", bound="FeatureExtractor")

DEEPEST = 4
_FEWEST_WEIGHTS = 2_000_000
_folding = threading.Lock()


class Normalisation(NamedTuple):
    """An image is RGB in [0, 1], less `mean`, over `std`."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


PLAIN = Normalisation()


class Level(NamedTuple):
    """A feature map, named after the stage that gives it. Members that name one stage share it.

    A map is stretched over the whole image. Where that is resized on its way, `stride` is rough.
    """

    name: str
    channels: int
    stride: float


class Member(NamedTuple):
    """Its levels, from the finest to the last, and the width of its pooled features.

    `pooled` names the stage that those come from, if it is not the last level. `borrowed` has
    levels of another network, of a kind that it lacks. `source` tells a user which backbone it is,
    where there are several. `pyramid` is its family's trait: a ViT's levels are no pyramid.
    """

    name: str
    levels: tuple[Level, ...]
    width: int
    pooled: str = ""
    borrowed: tuple[Level, ...] = ()
    source: str = ""
    pyramid: bool = True

    @property
    def last(self) -> str:
        return self.pooled or self.levels[-1].name


class Stage(NamedTuple):
    """`module` reads what `source`, an earlier stage or an input, gave. `depth` is what the
    frameworks freeze by: 0 for a stem, and `DEEPEST` for a member's last stage.

    A stage that `converts` belongs to a network that is large enough to gain by OpenVINO, and one
    that `takes_int8` to a network whose scores were measured to stand it. `torch_wins_in` is its
    family's. A stage that `resizes` only changes an image's scale. One that is a whole network has
    its name as `undivided`.
    """

    name: str
    source: str
    depth: int
    module: nn.Module
    in_trunk: bool
    converts: bool = False
    takes_int8: bool = False
    torch_wins_in: tuple[torch.dtype, ...] = ()
    resizes: bool = False
    undivided: str = ""


class FeatureExtractor(nn.Module, ABC):
    """RGB in, each member's maps out. A stage that members share runs once.

    An implementation describes itself, and this class does the running and freezing. It starts
    frozen. Frozen stages run as faster copies, which stay out of the state dict and are never
    changed once made, so several threads can share one extractor.

    Attributes:
        spec: Plain data, from which the network can be built again: a `Spec`, or `Sources`.
        feature_info: The members, with the baseline last if it is among them.
        inputs: How each input that a stage reads is normalised.
        poolers: What makes each member's pooled features, (B, width), from what its `last` stage
            gave. An extractor that `select` gave has none.
        size_divisor, min_size: Of the height and width that the stages take.
        int8: Where OpenVINO runs, the stages that take int8 multiply in that.
    """

    spec: Any
    feature_info: list[Member]
    inputs: dict[str, Normalisation]
    poolers: Sequence[nn.Module] = ()
    size_divisor = 1
    min_size = 32

    def __init__(self) -> None:
        super().__init__()
        self.training = False
        self._norm_eval = True
        self.int8 = False
        self._trainable: frozenset[str] = frozenset()
        self._folded: dict[tuple[nn.Module, torch.dtype, bool, bool], nn.Module] = {}
        self._digests: dict[nn.Module, str] = {}  # these last as long as the folded copies

    @abstractmethod
    def stages(self) -> list[Stage]:
        """Each once, in running order."""

    @abstractmethod
    def select(self, members: Sequence[int]) -> FeatureExtractor:
        """Only the maps of these members. Their stages keep their names and their modules."""

    def pool(self, member: int, last: Tensor) -> Tensor:
        return self.poolers[member](last)

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.feature_info]

    @property
    def sources(self) -> list[str]:
        """For a user: the backbone that each member is, or is a branch of."""
        return [member.source or self.spec.origin for member in self.feature_info]

    @property
    def licences(self) -> dict[str, str | None]:
        """Of the weights that its members use, by their names."""
        return {self.spec.origin: self.spec.licence}

    @property
    def normalisation(self) -> Normalisation:
        """For a framework that normalises by itself. Given that, the first input needs no work."""
        return next(iter(self.inputs.values()))

    def forward(
        self,
        images: Tensor,
        members: Iterable[int] | None = None,
        given: Normalisation = PLAIN,
        dtype: torch.dtype = torch.float32,
    ) -> dict[int, list[Tensor]]:
        """(B, 3, H, W) of any size to the levels of each member, or of each of `members`."""
        asked = range(len(self.feature_info)) if members is None else members
        names = {i: [level.name for level in self.feature_info[i].levels] for i in asked}
        wanted = {name for own in names.values() for name in own}
        maps = self.compute(self.prepare(images, given), wanted, dtype)
        return {i: [maps[name] for name in own] for i, own in names.items()}

    def prepare(self, images: Tensor, given: Normalisation = PLAIN) -> Maps:
        """The inputs, from images normalised as `given`, and stretched to a size that fits."""
        images = stretched(images, (self.min_size, self.min_size), self.size_divisor)
        if not torch.jit.is_tracing():
            images = images.contiguous(memory_format=torch.channels_last)
        return {name: _renormalise(images, given, own) for name, own in self.inputs.items()}

    def compute(
        self,
        known: Mapping[str, Tensor],
        wanted: Collection[str],
        dtype: torch.dtype = torch.float32,
    ) -> Maps:
        """The `wanted` maps, in float32. Only stages between those and the `known` ones run."""
        maps = dict(known)
        learning = self.training or torch.is_grad_enabled()
        stages = self.stages_for(wanted, known)
        tracing = torch.jit.is_tracing()  # a trace must hold the model's own weights
        own = self._trainable if learning else ()
        copies = {} if tracing else self.faster([x for x in stages if x.name not in own], dtype)
        for done, stage in enumerate(stages, 1):
            x = maps[stage.source]
            if stage.source not in {*wanted, *(later.source for later in stages[done:])}:
                del maps[stage.source]
            if stage.name in copies:
                with torch.no_grad():
                    maps[stage.name] = copies[stage.name](cast(x, dtype))
            else:
                mixed = dtype != torch.float32 and not tracing
                with torch.autocast(self._device.type, dtype) if mixed else nullcontext():
                    maps[stage.name] = stage.module(x)
        return {name: cast(maps[name], torch.float32) for name in wanted}

    def stages_for(self, wanted: Collection[str], known: Collection[str] = ()) -> list[Stage]:
        needed = set(wanted)
        found = []
        for stage in reversed(self.stages()):
            if stage.name in needed and stage.name not in known:
                needed.add(stage.source)
                found.append(stage)
        return found[::-1]

    def is_frozen(self, wanted: Collection[str]) -> bool:
        """Whether no stage on the way to these maps trains."""
        return self._trainable.isdisjoint(stage.name for stage in self.stages_for(wanted))

    def path_to(self, name: str) -> tuple[str, str]:
        """The input that a frozen stage's map comes from, and a digest of the layers on the way."""
        # Imported here, so that a network runs where only torch and timm are installed.
        from qd4v_core.models.digests import digest_of_module, key_of

        stages = self.stages_for([name])
        for stage in stages:
            if stage.module not in self._digests:
                self._digests[stage.module] = digest_of_module(stage.module)
        source = stages[0].source if stages else name  # an input may be asked for
        layers = [(self._digests[x.module], self.int8 and x.takes_int8) for x in stages]
        return source, key_of(*layers)

    def inputs_of(self, stages: Iterable[Stage]) -> set[str]:
        """The maps that these stages read and do not make."""
        sources = {stage.name: stage.source for stage in stages}
        return set(sources.values()) - sources.keys()

    def deeper_than(self, depth: int) -> list[Stage]:
        whole = [stage.undivided for stage in self.stages() if stage.undivided]
        if whole and 0 <= depth < DEEPEST:
            raise InputError(
                f"{whole[0]} is not divided into stages, so it is frozen or fine-tuned as a whole. "
                "Set model.backbone.frozen_stages to 4 or -1, or for a detector "
                "MODEL.BACKBONE.FREEZE_AT to 5 or 0."
            )
        return [stage for stage in self.stages() if stage.depth > depth]

    def train_only(self: E, stages: Iterable[Stage], norm_eval: bool = True) -> E:
        """Freeze all but `stages`. With `norm_eval`, their batch-norm statistics stay frozen."""
        modules = {stage.name: stage.module for stage in stages}
        self._trainable = frozenset(modules)
        self._norm_eval = norm_eval
        self.requires_grad_(False).forget_folded()
        for module in modules.values():
            module.requires_grad_(True)
        return self.train(self.training)

    def train(self: E, mode: bool = True) -> E:
        super().train(False)
        self.training = mode
        trainable = {stage.module for stage in self.stages() if stage.name in self._trainable}
        self._folded = {k: x for k, x in self._folded.items() if k[0] not in trainable}
        for module in trainable:
            module.train(mode and not self._norm_eval)
        return self

    def copy_weights(self, other: FeatureExtractor) -> None:
        """From the stages of the same names."""
        theirs = {stage.name: stage.module for stage in other.stages()}
        for stage in self.stages():
            stage.module.load_state_dict(theirs[stage.name].state_dict())
        self.forget_folded()

    def faster(self, stages: Sequence[Stage], dtype: torch.dtype) -> dict[str, nn.Module]:
        """By the stages' names, copies that take and give `dtype`, and pass no gradient."""
        converters: dict[str, Any] = {}
        found = {}
        device = self._device
        in_int8 = self.int8 and uses_openvino(device, torch.int8)
        with _folding:
            for stage in stages:
                int8 = stage.converts and stage.takes_int8 and in_int8
                in_openvino = uses_openvino(device, dtype, stage.torch_wins_in)
                converts = int8 or (stage.converts and in_openvino)
                key = (stage.module, dtype, converts, int8)
                if key not in self._folded:
                    if converts and self.is_frozen([stage.name]):
                        self._folded[key] = self._converted(stage, dtype, int8, converters)
                    else:
                        self._folded[key] = folded_copy(stage.module, dtype)
                found[stage.name] = self._folded[key]
        return found

    def _converted(
        self, stage: Stage, dtype: torch.dtype, int8: bool, converters: dict[str, Any]
    ) -> nn.Module:
        """`converters` has one for each input, which passes its generated images on only once."""
        # Imported here, so that a network runs where only torch and timm are installed.
        from qd4v_core.models.accel.converting import Converter

        path = self.stages_for([stage.name])
        source = path[0].source
        if source not in converters:
            normalise = partial(_renormalise, given=PLAIN, wanted=self.inputs[source])
            converters[source] = Converter(normalise, dtype, int8)
        return converters[source].fastest([x.module for x in path if not x.resizes])

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def forget_folded(self) -> None:
        """To be called whenever a weight changes."""
        self._folded = {}
        self._digests = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_folded": {}, "_digests": {}}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = [weight.data for weight in self.parameters()]
        super()._apply(*args, **kwargs)
        pairs = zip(before, self.parameters(), strict=True)
        if any((a.device, a.data_ptr()) != (b.device, b.data_ptr()) for a, b in pairs):
            self.forget_folded()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget_folded()
        super()._load_from_state_dict(*args, **kwargs)


def cast(value: Any, dtype: torch.dtype) -> Any:
    """What a stage gave, which is a tensor or several."""
    return tuple(x.to(dtype) for x in value) if isinstance(value, tuple) else value.to(dtype)


def is_worth_converting(network: Iterable[nn.Module]) -> bool:
    """Converting takes a second or two, which a tiny network would never save."""
    return sum(x.numel() for module in network for x in module.parameters()) >= _FEWEST_WEIGHTS


def _renormalise(images: Tensor, given: Normalisation, wanted: Normalisation) -> Tensor:
    if given == wanted:
        return images
    values = (torch.tensor(x, dtype=images.dtype).view(3, 1, 1) for x in (*given, *wanted))
    mean, std, new_mean, new_std = (send(x, images.device) for x in values)
    return (images * std + (mean - new_mean)) / new_std


class ExtractorHost(nn.Module):
    """A framework's backbone, whose layers are an extractor's, under the names they have there."""

    extractor: FeatureExtractor

    def host(self, extractor: FeatureExtractor) -> None:
        vars(self).update(extractor=extractor, _modules=extractor._modules)
        self.spec = extractor.spec
        self.branch_names = extractor.names
        self.train(False)

    def train(self, mode: bool = True) -> Any:
        self.training = self.extractor.train(mode).training
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.extractor._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.extractor.forget_folded()
        super()._load_from_state_dict(*args, **kwargs)


def member_choices(count: int) -> dict[str | int, list[int]]:
    """What a config may ask for among so many branches, and the positions that each stands for."""
    *members, baseline = range(count)
    # A plain backbone's `members` is its baseline, so that one flag turns any config to that.
    groups = {"all": [*members, baseline], "baseline": [baseline], "members": members or [baseline]}
    return dict([*groups.items(), *((index, [index]) for index in members)])
