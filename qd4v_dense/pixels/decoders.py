"""The kinds of head, by their settings. A *decoder* turns one branch's maps into logits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor, nn

from qd4v_core.errors import require
from qd4v_core.models.features import Level
from qd4v_core.settings import setting, validated
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.grids import resize
from qd4v_dense.pixels.heads import LinearHead
from qd4v_dense.pixels.student.head import PyramidHead

Layers = LinearHead | DetailHead | ConvHead | PyramidHead


class Decoder(nn.Module):
    """`layers` read the maps at `in_index`. Their tensors are named as in mmsegmentation, so that
    its tools can load a run.
    """

    align_corners = False

    def __init__(self, name: str, layers: Layers, in_index: Sequence[int]) -> None:
        super().__init__()
        self.decode_head = nn.ModuleDict({name: layers})
        self.in_index = list(in_index)

    @property
    def layers(self) -> Layers:
        (layers,) = self.decode_head.values()
        assert isinstance(layers, Layers)
        return layers

    def coarse_logits(self, maps: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """On the head's own grid."""
        return run_layers(self.layers, [maps[index] for index in self.in_index], dtype)

    def logits(
        self, maps: Sequence[Tensor], size: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """(B, classes, *size)."""
        return resize(self.coarse_logits(maps, dtype), size)


def run_layers(layers: Layers, maps: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """`dtype` is the backbone's, which only a `DetailHead` follows."""
    return layers(maps, dtype) if isinstance(layers, DetailHead) else layers(maps)


class Head(Protocol):
    """The settings of a kind of head. One that `reads_image` is given it as its last map."""

    @property
    def reads_image(self) -> bool: ...

    def decoder(self, levels: Sequence[Level], num_classes: int, joint: bool) -> nn.Module:
        """For these maps, which a `joint` head gets from several branches."""


class OwnHead:
    """`stored_as` is the name of its layers in a state dict."""

    reads_image: ClassVar[bool] = True
    stored_as: ClassVar[str] = "layers"

    def positions(self, count: int) -> list[int]:
        """Of the maps that it reads, among so many."""
        return list(range(count))

    def layers(self, channels: Sequence[int], num_classes: int) -> Layers:
        """`channels` are those of the maps that it reads."""
        raise NotImplementedError

    def decoder(self, levels: Sequence[Level], num_classes: int, joint: bool = False) -> Decoder:
        positions = self.positions(len(levels))
        layers = self.layers([levels[index].channels for index in positions], num_classes)
        return Decoder(self.stored_as, layers, positions)


@dataclass(frozen=True)
class Linear(OwnHead):
    """Batch norm and a 1x1 convolution on the stages `in_index`. The published head has (3,).

    `norm_eval` keeps the batch-norm statistics under SGD, as solved heads need.
    """

    in_index: int | Sequence[int] = (1, 2, 3)
    norm_eval: bool = False

    reads_image: ClassVar[bool] = False
    stored_as: ClassVar[str] = "linear"

    def positions(self, count: int) -> list[int]:
        index = [self.in_index] if isinstance(self.in_index, int) else list(self.in_index)
        valid = index == [stage for stage in range(4) if stage in index] and 3 in index
        expected = "rising stage numbers from 0 to 3, ending with 3"
        require(valid, "model.decode_head.in_index", self.in_index, expected)
        return index

    def layers(self, channels: Sequence[int], num_classes: int) -> Layers:
        return LinearHead(channels, num_classes)


@dataclass(frozen=True)
class Detail(OwnHead):
    """A hidden layer of `channels` over every map and a patch of the image. Its logits have this
    `stride` in the image's pixels: 2 takes a quarter of the time of 1.
    """

    channels: int = setting(128, ge=1)
    stride: int = setting(1, ge=1, le=8)

    def layers(self, channels: Sequence[int], num_classes: int) -> Layers:
        return DetailHead(channels, num_classes, self.channels, self.stride)


@dataclass(frozen=True)
class Conv(OwnHead):
    """A convolutional decoder over the maps and the image. Its logits have this `stride` in the
    image's pixels. `strides` are those of the maps but for the image, which a segmenter fills in.
    """

    stride: int = setting(2, ge=1, le=8)
    strides: Sequence[float] = (4, 8, 16, 32)

    def positions(self, count: int) -> list[int]:
        """Of maps with one stride it reads the last two, since a ViT's first blocks overfit."""
        strides = list(self.strides)
        valid = count - len(strides) in (0, 1) and all(x > 0 for x in strides)
        require(valid, "model.decode_head.strides", self.strides, "a positive number for each map")
        read = [i for i, own in enumerate(strides) if strides[i:4].count(own) <= 2]
        return [*read, *range(len(strides), count)]

    def layers(self, channels: Sequence[int], num_classes: int) -> Layers:
        strides = [self.strides[index] for index in self.positions(len(self.strides))]
        return ConvHead(channels, strides, num_classes, self.stride)

    def decoder(self, levels: Sequence[Level], num_classes: int, joint: bool = False) -> Decoder:
        told = replace(self, strides=[level.stride for level in levels[:-1]])
        return OwnHead.decoder(told, levels, num_classes)


@dataclass(frozen=True)
class Pyramid(OwnHead):
    """A light decoder over four maps and the image."""

    stride: Literal[1, 2] = 2

    def positions(self, count: int) -> list[int]:
        return [0, 1, 2, 3, -1]

    def layers(self, channels: Sequence[int], num_classes: int) -> Layers:
        return PyramidHead(channels, num_classes, self.stride)


# By their `type` in a config.
HEADS: dict[str, type[OwnHead]] = {
    "QDHead": Linear,
    "QDDetailHead": Detail,
    "QDConvHead": Conv,
    "QDPyramidHead": Pyramid,
}
# The keys of a config's head that the segmenter fills in, or that only SGD uses.
OTHER_KEYS = ("type", "num_classes", "in_channels", "loss_decode")


def second_head_in(model: Mapping[str, Any]) -> dict[str, Any]:
    """A config's ``model.second_head``, which may be left out."""
    return {"type": "QDConvHead", **(model.get("second_head") or {})}


def head_of(section: Mapping[str, Any], name: str = "decode_head") -> OwnHead:
    given = {key: value for key, value in section.items() if key not in OTHER_KEYS}
    return validated(HEADS[section["type"]], given, f"model.{name}.")
