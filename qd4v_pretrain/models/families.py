"""The one place that knows how a timm model comes apart, and what its tensors are called."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import timm
from torch import Tensor, nn

from qd4v_pretrain.core.errors import InputError, did_you_mean


@dataclass(frozen=True)
class ModelParts:
    """A classifier as ``classifier(pool(stages[-1](...stages[0](stem(x)))))``."""

    stem: nn.Module
    stages: list[nn.Module]
    pool: nn.Module
    classifier: nn.Module
    channels: tuple[int, ...]
    strides: tuple[int, ...]
    width: int  # of the pooled features
    size_divisor: int = 1


@dataclass(frozen=True)
class Family:
    """The adapter for the models of the timm module `name`. It names their submodules, of which a
    variant may lack some. A family that is built or divided otherwise overrides the methods.
    """

    name: str
    stem: tuple[str, ...]
    pool: tuple[str, ...]
    classifier: str

    def create(self, name: str, output_stride: int, **arguments: Any) -> nn.Module:
        return timm.create_model(name, output_stride=output_stride, **arguments)

    def split(self, model: Any) -> ModelParts:
        """The parts are the model's own modules, not copies."""
        modules, levels = dict(model.named_modules()), model.feature_info[-4:]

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
        )


RESNET = Family("resnet", ("conv1", "bn1", "act1", "maxpool"), ("global_pool",), "fc")
CONVNEXT = Family(
    "convnext",
    ("stem",),
    ("norm_pre", "head.global_pool", "head.norm", "head.flatten", "head.pre_logits"),
    "head.fc",
)
FAMILIES = (RESNET, CONVNEXT)


def supported_names(pretrained: bool = False) -> list[str]:
    lists = (timm.list_models(module=family.name, pretrained=pretrained) for family in FAMILIES)
    return [name for names in lists for name in names]


def family_of(name: str) -> Family:
    architecture = name.partition(".")[0]
    for family in FAMILIES:
        if architecture in timm.list_models(module=family.name):
            return family
    hint = "" if timm.is_model(architecture) else did_you_mean(architecture, supported_names())
    raise InputError(
        f"The backbone '{name}' cannot be split: only timm's ResNets and ConvNeXts are supported."
        f"{hint} Pass one such as resnet18.a1_in1k or convnext_tiny.fb_in1k."
    )


Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Naming:
    """How some library names a family's tensors. A network that it wrote has a `landmark`."""

    family: Family
    landmark: str
    to_timm: Callable[[Tensors], dict[str, Tensor]] = dict


def _from_torchvision_convnext(tensors: Tensors) -> dict[str, Tensor]:
    inside = {"block.0": "conv_dw", "block.2": "norm", "block.3": "mlp.fc1", "block.5": "mlp.fc2"}
    outside = {"features.0": "stem", "classifier.0": "head.norm", "classifier.2": "head.fc"}
    renamed = {}
    for name, tensor in tensors.items():
        # Its `features` alternate between a downsampling layer and a stage's blocks.
        if found := re.fullmatch(r"features\.([1-7])\.(.+)", name):
            stage, is_blocks = divmod(int(found[1]), 2)
            name = f"stages.{stage}.{'blocks' if is_blocks else 'downsample'}.{found[2]}"
        for old, new in {**inside, **outside}.items():
            name = name.replace(f"{old}.", f"{new}.")
        if name.endswith("layer_scale"):
            name, tensor = name.replace("layer_scale", "gamma"), tensor.flatten()
        renamed[name] = tensor
    return renamed


def _from_openmmlab_resnet(tensors: Tensors) -> dict[str, Tensor]:
    """Its names are timm's and torchvision's, but for the deep stem of ResNetV1c and ResNetV1d."""
    return _renamed(tensors, {r"^stem\.7\.": "bn1.", r"^stem\.(?=\d)": "conv1."})


def _from_detectron2_resnet(tensors: Tensors) -> dict[str, Tensor]:
    stages = {rf"^res{stage + 1}\.": f"layer{stage}." for stage in range(1, 5)}
    layers = {r"shortcut\.norm\.": "downsample.1.", r"shortcut\.": "downsample.0."}
    layers |= {r"conv(\d)\.norm\.": r"bn\1.", r"^stem\.": "", r"^linear\.": "fc."}
    return _renamed(tensors, stages | layers)


def _renamed(tensors: Tensors, rules: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = dict(tensors)
    for pattern, replacement in rules.items():
        renamed = {re.sub(pattern, replacement, name): x for name, x in renamed.items()}
    return renamed


DETECTRON2 = Naming(RESNET, "res2.0.conv1.weight", _from_detectron2_resnet)
NAMINGS = (
    Naming(RESNET, "layer1.0.conv1.weight", _from_openmmlab_resnet),
    DETECTRON2,
    Naming(CONVNEXT, "stages.0.blocks.0.conv_dw.weight"),
    Naming(CONVNEXT, "features.1.0.layer_scale", _from_torchvision_convnext),
)
