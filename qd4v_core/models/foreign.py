"""Reads a file of weights that another program wrote, and finds the networks inside it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qd4v_core.errors import InputError
from qd4v_core.models.families import Family
from qd4v_core.models.namings import DETECTRON2, NAMINGS, Naming
from qd4v_core.storage.tensor_files import is_safetensors, open_safetensors
from qd4v_core.storage.torch_files import container_of, read_torch_file

# Training programs keep slowly moving copies beside the network that they train.
_SHADOW = re.compile(r"(^|[._])(ema|encoder_k|momentum)[._]")
_MOCO = re.compile(r"encoder_[qk]\.")
# The paper's program keeps its members and then the baseline in these two lists.
_BRANCH = re.compile(r"branches_(layer4|fc)\.(\d{1,4})\.(.+)")
_CAFFE2_LANDMARK = "res2_0_branch2a_w"
_CAFFE_STYLE = re.compile(r"""\bstyle\s*=\s*['"]caffe['"]""")
_SMALLEST_HOLE = 16384  # bytes


@dataclass(frozen=True)
class Network:
    """The tensors below `prefix`, by timm's names: a whole model for each branch, baseline last.

    One that is `maybe_caffe` comes from a program whose ResNets are usually of Caffe's style.
    One that is `bare` has timm's own names, and no sign of the program that trained it.
    """

    prefix: str
    family: Family
    branches: list[dict[str, Tensor]]
    maybe_caffe: bool = False
    bare: bool = True


def read_networks(path: Path, namings: Sequence[Naming] = NAMINGS) -> list[Network]:
    """Wrappers such as ``state_dict`` count as part of a name, so all are found the same way."""
    saved = _read_file(path)
    tensors = dict(_flatten(saved))
    if _is_caffe_style(saved, tensors):
        raise InputError(
            f"{path} holds a Caffe-style ResNet, which strides in its 1x1 convolutions and reads "
            "BGR. No timm model computes that. Pass weights in PyTorch's style, such as "
            "torchvision's, or a timm name such as resnet50.tv2_in1k."
        )
    networks = []
    for naming in namings:
        for name in tensors:
            if f".{name}".endswith(f".{naming.landmark}"):
                prefix = name.removesuffix(naming.landmark)
                written = _outputs(tensors, prefix)
                branches = [*map(naming.to_timm, written)]
                renamed = branches[-1].keys() != written[-1].keys()
                bare = not (renamed or len(branches) > 1 or _MOCO.search(prefix))
                # A bare backbone under these names was converted from torchvision's.
                maybe_caffe = naming is DETECTRON2 and "backbone." in prefix
                networks.append(Network(prefix, naming.family, branches, maybe_caffe, bare))
    if not networks:
        seen = f"its first tensor is {next(iter(tensors))}" if tensors else "it holds no tensors"
        if namings is not NAMINGS:
            raise InputError(
                f"{path} has no tensor {namings[0].landmark}, so it is not of this architecture "
                f"({seen}). Pass timm's state dict of it, or name another."
            )
        raise InputError(
            f"{path} holds no ResNet, ConvNeXt or ViT under names that qd4v knows ({seen}). "
            "Pass a state dict of timm's or torchvision's, a MoCo checkpoint, or an ensemble. "
            "Read any other model of timm's with `qd4v convert FILE --architecture NAME`."
        )
    if is_safetensors(path) or container_of(path) != "zip":
        for network in networks:
            _refuse_holes(network.branches, path)
    return networks


def read_tensors_of(path: Path) -> dict[str, Tensor]:
    """Of a plain state dict, whatever network it is."""
    tensors = dict(_flatten(_read_file(path)))
    _refuse_holes([tensors], path)
    return tensors


def choose_network(networks: list[Network], path: Path, part: str | None) -> Network:
    if part is None:
        chosen = [n for n in networks if not _SHADOW.search(n.prefix)] or networks
    else:
        chosen = [n for n in networks if part in n.prefix]
    if len(chosen) != 1:
        found = "several networks" if chosen else f"no network under '{part}'"
        prefixes = ", ".join(f"'{network.prefix}'" for network in networks)
        raise InputError(
            f"{path} holds {found}: its prefixes are {prefixes}. "
            "Choose one with `qd4v convert FILE --part TEXT`."
        )
    return chosen[0]


def _outputs(tensors: Mapping[str, Tensor], prefix: str) -> list[dict[str, Tensor]]:
    shared: dict[str, Tensor] = {}
    branches: dict[int, dict[str, Tensor]] = {}
    outer = prefix.removesuffix("base_model.")
    for name, tensor in tensors.items():
        if not name.startswith(outer):
            continue
        inner = name.removeprefix(prefix if name.startswith(prefix) else outer)
        if found := _BRANCH.fullmatch(inner):
            branches.setdefault(int(found[2]), {})[f"{found[1]}.{found[3]}"] = tensor
        elif name.startswith(prefix) and tensor.is_floating_point():
            shared[inner] = tensor
    if not branches:
        return [shared]
    trunk = {name: t for name, t in shared.items() if not name.startswith(("layer4.", "fc."))}
    owned = (branches.get(index, {}) for index in range(max(branches) + 1))
    return [trunk | {k: t for k, t in own.items() if t.is_floating_point()} for own in owned]


def _read_file(path: Path) -> Any:
    if not is_safetensors(path):
        return read_torch_file(path)
    with open_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _is_caffe_style(saved: Any, tensors: Mapping[str, Tensor]) -> bool:
    """By Caffe2's names, or by the config whose text mmengine and mmcv keep in ``meta``."""
    meta = saved.get("meta") if isinstance(saved, Mapping) else None
    config = meta.get("cfg", meta.get("config")) if isinstance(meta, Mapping) else None
    stated = isinstance(config, str) and _CAFFE_STYLE.search(config) is not None
    return stated or any(name.endswith(_CAFFE2_LANDMARK) for name in tensors)


def _refuse_holes(branches: Sequence[Mapping[str, Tensor]], path: Path) -> None:
    """For formats with no checksum. A failed disk or download leaves one long run of zeros that
    starts or ends inside a filter. Pruning leaves whole filters, or zeros all over the tensor.
    """
    for name, tensor in (item for branch in branches for item in branch.items()):
        zero = tensor.flatten() == 0
        count = int(zero.sum())
        if tensor.ndim < 2 or count * tensor.element_size() < _SMALLEST_HOLE:
            continue
        values, lengths = torch.unique_consecutive(zero, return_counts=True)
        longest = int((lengths * values).argmax())
        start, length, row = int(lengths[:longest].sum()), int(lengths[longest]), tensor[0].numel()
        if length > 0.99 * count and (start % row or length % row):
            raise InputError(
                f"{path} looks damaged: {length} values in a row are zero in {name}, and its "
                "format has no checksum. Download or copy it again. If the zeros are meant, "
                "save its state dict again with torch.save."
            )


def _flatten(value: object, prefix: str = "", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix[:-1], value
    elif isinstance(value, Mapping) and depth:
        for key, item in value.items():
            yield from _flatten(item, f"{prefix}{key}.", depth - 1)
