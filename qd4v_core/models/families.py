"""The one place that knows how a timm model comes apart."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import timm
from torch import Tensor, nn

from qd4v_core.errors import InputError, did_you_mean
from qd4v_core.models import vit

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class ModelParts:
    """A classifier as ``classifier(pool(stages[-1](...stages[0](stem(x)))))``.

    Where the stages do not give maps themselves, each has one of the `readers`, which does.
    """

    stem: nn.Module
    stages: list[nn.Module]
    pool: nn.Module
    classifier: nn.Module
    channels: tuple[int, ...]
    strides: tuple[int, ...]
    width: int  # of the pooled features
    size_divisor: int
    readers: tuple[nn.Module, ...] = ()


@dataclass(frozen=True)
class Family:
    """The adapter for the models of the timm module `name`. It names their submodules, of which a
    variant may lack some. A family that is built or divided otherwise overrides the methods.

    Attributes:
        pyramid: Its stages give maps from fine to coarse. Otherwise all are of one coarse stride.
        size_divisor: Of the sides that it takes, unless `split` finds a model's own.
        can_branch: Its late stages can be copied and pre-trained as members.
    """

    name: str
    stem: tuple[str, ...]
    pool: tuple[str, ...]
    classifier: str
    pyramid: bool = True
    size_divisor: int = 1
    can_branch: bool = True

    def models(self, pretrained: bool = False) -> list[str]:
        return timm.list_models(module=self.name, pretrained=pretrained)

    def candidates(self, tensors: Tensors) -> list[str]:
        """The models that these might be the weights of, the plainest first."""
        return sorted(self.models(), key=len)

    def create(self, name: str, output_stride: int, **arguments: Any) -> nn.Module:
        return timm.create_model(name, output_stride=output_stride, **arguments)

    def split(self, model: Any) -> ModelParts:
        """The parts are the model's own modules, not copies."""
        modules = dict(model.named_modules())
        levels = model.feature_info[-4:]

        def chain(names: tuple[str, ...]) -> nn.Module:
            named = ((name.rpartition(".")[2], modules[name]) for name in names if name in modules)
            return nn.Sequential(OrderedDict(named))

        return ModelParts(
            stem=chain(self.stem),
            stages=[model.get_submodule(level["module"]) for level in levels],
            pool=chain(self.pool),
            classifier=model.get_submodule(self.classifier),
            channels=tuple(level["num_chs"] for level in levels),
            strides=tuple(level["reduction"] for level in levels),
            width=model.head_hidden_size,
            size_divisor=self.size_divisor,
        )


class _Transformers(Family):
    """timm keeps DINOv3 in another module, with EVA."""

    def models(self, pretrained: bool = False) -> list[str]:
        dinov3 = timm.list_models("*_dinov3*", module="eva", pretrained=pretrained)
        return [*super().models(pretrained), *dinov3]

    def candidates(self, tensors: Tensors) -> list[str]:
        """There are hundreds, and building one takes time, but a name tells the patch's size."""
        patch = f"patch{tensors['patch_embed.proj.weight'].shape[-1]}_"
        names = super().candidates(tensors)
        return [name for name in names if patch in name or "patch" not in name]

    def create(self, name: str, output_stride: int, **arguments: Any) -> nn.Module:
        return timm.create_model(name, **arguments)

    def split(self, model: Any) -> ModelParts:
        stem = vit.Stem(model)
        ends = [len(model.blocks) * part // 4 for part in range(5)]
        return ModelParts(
            stem=stem,
            stages=[vit.Blocks(model, model.blocks[start:end]) for start, end in pairwise(ends)],
            pool=vit.Pool(model),
            classifier=model.get_submodule(self.classifier),
            channels=(model.embed_dim,) * 4,
            strides=(stem.patch,) * 4,
            width=model.head_hidden_size,
            size_divisor=stem.patch,
            readers=tuple(vit.Reader(model) for _ in range(4)),
        )


RESNET = Family("resnet", ("conv1", "bn1", "act1", "maxpool"), ("global_pool",), "fc")
CONVNEXT = Family(
    "convnext",
    ("stem",),
    ("norm_pre", "head.global_pool", "head.norm", "head.flatten", "head.pre_logits"),
    "head.fc",
)
VIT = _Transformers("vision_transformer", (), (), "head", pyramid=False)
FAMILIES = (RESNET, CONVNEXT, VIT)


def supported_names(pretrained: bool = False) -> list[str]:
    return [name for family in FAMILIES for name in family.models(pretrained)]


def family_of(name: str) -> Family:
    architecture = name.partition(".")[0]
    for family in FAMILIES:
        if architecture in family.models():
            return family
    hint = "" if timm.is_model(architecture) else did_you_mean(architecture, supported_names())
    raise InputError(
        f"The backbone '{name}' cannot be split: only timm's ResNets, ConvNeXts and plain ViTs "
        f"are supported.{hint} Pass one such as resnet18.a1_in1k, convnext_tiny.fb_in1k or "
        "vit_small_patch14_dinov2.lvd142m."
    )
