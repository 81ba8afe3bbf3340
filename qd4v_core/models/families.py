"""The one place that knows how a timm model comes apart."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn

from qd4v_core.errors import InputError, did_you_mean
from qd4v_core.models import vit
from qd4v_core.models.undivided import Pick, undivided

Tensors = Mapping[str, Tensor]
# These take any size, if they are told so.
_SWINS = ["swin_transformer", "swin_transformer_v2"]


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
    strides: tuple[float, ...]
    width: int  # of the pooled features
    size_divisor: int
    readers: tuple[nn.Module, ...] = ()
    min_size: int = 32


@dataclass(frozen=True)
class Family:
    """The adapter for the models of the timm module `name`. It names their submodules, of which a
    variant may lack some. A family that is built or divided otherwise overrides the methods.

    Attributes:
        can_branch: Its late stages can be copied and pre-trained as members.
        torch_wins_in: The types in which torch passes it at least as fast as OpenVINO does.
    """

    name: str
    stem: tuple[str, ...]
    pool: tuple[str, ...]
    classifier: str
    can_branch: bool = True
    torch_wins_in: tuple[torch.dtype, ...] = ()

    def models(self, pretrained: bool = False) -> list[str]:
        return timm.list_models(module=self.name, pretrained=pretrained)

    def candidates(self, tensors: Tensors) -> list[str]:
        """The models that these might be the weights of, the plainest first."""
        return sorted(self.models(), key=len)

    def arguments_for(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """With which the architecture alone builds the model of this `pretrained_cfg`."""
        return {}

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
            size_divisor=1,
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


class _AnyOther(Family):
    """It is not split. The whole model is its last stage, and the others pass the image on."""

    def arguments_for(self, known: Mapping[str, Any]) -> dict[str, Any]:
        usual = timm.get_pretrained_cfg(known["architecture"])
        resized = known.get("fixed_input_size") and tuple(known["input_size"]) != usual.input_size
        return {"img_size": known["input_size"][-1]} if resized else {}

    def create(self, name: str, output_stride: int, **arguments: Any) -> nn.Module:
        architecture = name.partition(".")[0]
        if timm.models.is_model_in_modules(architecture, _SWINS):
            arguments["strict_img_size"] = False
        if output_stride != 32 and _dilates(architecture, output_stride):
            arguments["output_stride"] = output_stride
        model = timm.create_model(name, **arguments)
        if size := arguments.get("img_size"):
            sides = (size, size) if isinstance(size, int) else size
            model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, *sides)}
        return model

    def split(self, model: Any) -> ModelParts:
        whole = undivided(model, model.pretrained_cfg["input_size"][1:])
        return ModelParts(
            stem=nn.Identity(),
            stages=[nn.Identity(), nn.Identity(), nn.Identity(), whole.network],
            pool=Pick(-1),
            classifier=nn.Identity(),
            channels=whole.channels,
            strides=whole.strides,
            width=whole.width,
            size_divisor=whole.size_divisor,
            min_size=whole.min_size,
        )


@cache
def _dilates(architecture: str, output_stride: int) -> bool:
    try:
        with torch.device("meta"):
            timm.create_model(architecture, output_stride=output_stride)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


RESNET = Family(
    "resnet",
    ("conv1", "bn1", "act1", "maxpool"),
    ("global_pool",),
    "fc",
    torch_wins_in=(torch.float32, torch.bfloat16),
)
CONVNEXT = Family(
    "convnext",
    ("stem",),
    ("norm_pre", "head.global_pool", "head.norm", "head.flatten", "head.pre_logits"),
    "head.fc",
    torch_wins_in=(torch.bfloat16,),
)
VIT = _Transformers("vision_transformer", (), (), "head")
FAMILIES = (RESNET, CONVNEXT, VIT)
OTHERS = _AnyOther("", (), (), "", can_branch=False)


def family_of(name: str) -> Family:
    architecture = name.partition(".")[0]
    if ":" in name or not timm.is_model(architecture):
        hint = did_you_mean(architecture, timm.list_models())
        raise InputError(
            f"timm {timm.__version__} has no architecture '{architecture}'.{hint} Check the name, "
            "or install a later timm."
        )
    return next((family for family in FAMILIES if architecture in family.models()), OTHERS)
