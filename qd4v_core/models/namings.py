"""What other libraries call a family's tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from qd4v_core.models.families import CONVNEXT, RESNET, VIT, Family, Tensors


@dataclass(frozen=True)
class Naming:
    """How some library names a family's tensors. A network that it wrote has a `landmark`."""

    family: Family
    landmark: str
    to_timm: Callable[[Tensors], dict[str, Tensor]] = dict


def _from_torchvision_convnext(tensors: Tensors) -> dict[str, Tensor]:
    inside = {"block.0": "conv_dw", "block.2": "norm", "block.3": "mlp.fc1", "block.5": "mlp.fc2"}
    outside = {"features.0": "stem", "classifier.0": "head.norm", "classifier.2": "head.fc"}
    found_tensors = {}
    for name, tensor in tensors.items():
        # Its `features` alternate between a downsampling layer and a stage's blocks.
        if found := re.fullmatch(r"features\.([1-7])\.(.+)", name):
            stage, is_blocks = divmod(int(found[1]), 2)
            name = f"stages.{stage}.{'blocks' if is_blocks else 'downsample'}.{found[2]}"
        for old, new in {**inside, **outside}.items():
            name = name.replace(f"{old}.", f"{new}.")
        if name.endswith("layer_scale"):
            name, tensor = name.replace("layer_scale", "gamma"), tensor.flatten()
        found_tensors[name] = tensor
    return found_tensors


def _from_openmmlab_resnet(tensors: Tensors) -> dict[str, Tensor]:
    """Its names are timm's and torchvision's, but for the deep stem of ResNetV1c and ResNetV1d."""
    return renamed(tensors, {r"^stem\.7\.": "bn1.", r"^stem\.(?=\d)": "conv1."})


def _from_detectron2_resnet(tensors: Tensors) -> dict[str, Tensor]:
    stages = {rf"^res{stage + 1}\.": f"layer{stage}." for stage in range(1, 5)}
    layers = {r"shortcut\.norm\.": "downsample.1.", r"shortcut\.": "downsample.0."}
    layers |= {r"conv(\d)\.norm\.": r"bn\1.", r"^stem\.": "", r"^linear\.": "fc."}
    return renamed(tensors, stages | layers)


def from_dino(tensors: Tensors) -> dict[str, Tensor]:
    """DINOv2's and DINOv3's own checkpoints differ a little from timm's, which pass unchanged."""
    unused = ("mask_token", "rope_embed.", "bias_mask", "local_cls_norm.")
    found = {name: x for name, x in tensors.items() if not any(part in name for part in unused)}
    rules = {r"mlp\.w12\.": "mlp.fc1.", r"mlp\.w3\.": "mlp.fc2."}
    rules |= {r"mlp\.w1\.": "mlp.fc1_g.", r"mlp\.w2\.": "mlp.fc1_x."}
    if "register_tokens" in found:  # timm then gives positions to the patches alone
        positions = found["pos_embed"]
        found.update(cls_token=found["cls_token"] + positions[:, :1], pos_embed=positions[:, 1:])
    if "storage_tokens" in found:
        rules[r"ls(\d)\.gamma"] = r"gamma_\1"
        for name in [name for name in found if name.endswith("qkv.bias")]:
            query, _, value = found.pop(name).chunk(3)  # the keys' is masked out
            found.update({name.replace("qkv.", "q_"): query, name.replace("qkv.", "v_"): value})
    return renamed(found, {**rules, "^(register|storage)_tokens": "reg_token"})


def renamed(tensors: Tensors, rules: Mapping[str, str]) -> dict[str, Tensor]:
    found = dict(tensors)
    for pattern, replacement in rules.items():
        found = {re.sub(pattern, replacement, name): x for name, x in found.items()}
    return found


DETECTRON2 = Naming(RESNET, "res2.0.conv1.weight", _from_detectron2_resnet)
NAMINGS = (
    Naming(RESNET, "layer1.0.conv1.weight", _from_openmmlab_resnet),
    DETECTRON2,
    Naming(CONVNEXT, "stages.0.blocks.0.conv_dw.weight"),
    Naming(CONVNEXT, "features.1.0.layer_scale", _from_torchvision_convnext),
    Naming(VIT, "patch_embed.proj.weight", from_dino),
)
