"""Our heads as decode heads, and a stock segmentor less its backbone as a branch's decoder."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmseg.models import CascadeEncoderDecoder, EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor, nn

from qd4v_core.models.features import Level
from qd4v_dense.pixels.backbone import IMAGE
from qd4v_dense.pixels.decoders import HEADS, Layers, head_of, run_layers
from qd4v_dense.pixels.grids import resize


class OwnDecodeHead(BaseDecodeHead):
    """Each takes the fields of its settings in `pixels.decoders`, and these.

    Args:
        in_channels: Of each map that it reads. `QDSegmentor` fills it in. If the last is 3, that
            map is the image, as a `QDBackbone` with ``detail`` gives it.
        num_classes, loss_decode: As in any decode head. Only SGD uses the loss.
    """

    kind: str

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        loss_decode: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        **fields: Any,
    ) -> None:
        settings = head_of({**fields, "type": self.kind})
        positions = settings.positions(len(in_channels))
        if settings.reads_image:
            in_channels = [in_channels[index] for index in positions]
        super().__init__(
            in_channels=list(in_channels),
            channels=getattr(settings, "channels", 1),
            num_classes=num_classes,
            out_channels=num_classes,
            in_index=positions,
            input_transform="multiple_select",
            dropout_ratio=0,
            loss_decode=loss_decode or {"type": "CrossEntropyLoss"},
            init_cfg=None,
        )
        del self.conv_seg
        self.settings = settings
        self.add_module(settings.stored_as, settings.layers(in_channels, num_classes))

    @property
    def own_layers(self) -> Layers:
        return getattr(self, self.settings.stored_as)

    def train(self, mode: bool = True) -> "OwnDecodeHead":
        super().train(mode)
        if getattr(self.settings, "norm_eval", False):
            self.own_layers.eval()
        return self

    def forward(self, inputs: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        return run_layers(self.own_layers, self._transform_inputs(inputs), dtype)


@MODELS.register_module()
class QDHead(OwnDecodeHead):
    kind = "QDHead"


@MODELS.register_module()
class QDDetailHead(OwnDecodeHead):
    kind = "QDDetailHead"


@MODELS.register_module()
class QDConvHead(OwnDecodeHead):
    kind = "QDConvHead"


@MODELS.register_module()
class QDPyramidHead(OwnDecodeHead):
    kind = "QDPyramidHead"


class StockDecoder(EncoderDecoder):
    """It is given a backbone's maps in place of images, and serves as a `Decoder`."""

    @property
    def last_head(self) -> Any:
        heads = self.decode_head
        return heads[-1] if isinstance(heads, nn.ModuleList) else heads

    @property
    def layers(self) -> Layers | None:
        """Those of our own head, if they are all that it predicts with."""
        is_own = isinstance(self.decode_head, OwnDecodeHead) and not self.with_neck
        return self.decode_head.own_layers if is_own else None

    @property
    def in_index(self) -> Any:
        return self.last_head.in_index

    def coarse_logits(self, maps: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """Only of our own heads."""
        return self.decode_head(self.extract_feat(maps), dtype)

    def logits(
        self, maps: Sequence[Tensor], size: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """A head that gives one channel gets two classes."""
        if isinstance(self.decode_head, OwnDecodeHead):
            return resize(self.coarse_logits(maps, dtype), size)
        logits = self.encode_decode(maps, [{"img_shape": tuple(size), "ori_shape": tuple(size)}])
        if self.out_channels > 1:
            return logits
        threshold = self.last_head.threshold
        background = torch.full_like(logits, math.log(threshold / (1 - threshold)))
        return torch.cat([background, logits], dim=1)


class CascadeDecoder(CascadeEncoderDecoder, StockDecoder):
    pass


@dataclass(frozen=True)
class StockHeads:
    """A `Head`, by the arguments of `EncoderDecoder`. A list of decode heads is a cascade."""

    arguments: Mapping[str, Any]

    @property
    def reads_image(self) -> bool:
        head = self.arguments["decode_head"]
        own = HEADS.get(head.get("type", "")) if isinstance(head, Mapping) else None
        return own is not None and own.reads_image

    def decoder(self, levels: Sequence[Level], num_classes: int, joint: bool) -> nn.Module:
        """A head that names no ``in_channels`` gets those of the maps, as a `joint` one does."""
        channels = [level.channels for level in levels]
        arguments = copy.deepcopy(dict(self.arguments))
        if arguments["neck"] is None:
            for heads in (arguments["decode_head"], arguments["auxiliary_head"] or []):
                for head in heads if isinstance(heads, list | tuple) else [heads]:
                    if head["type"] == "QDConvHead":
                        head["strides"] = [level.stride for level in levels if level != IMAGE]
                        head["in_channels"] = channels
                    elif joint or head.get("in_channels") is None:
                        head["in_channels"] = _channels_read(head, channels)
        backbone = {"type": nn.Identity}
        if isinstance(arguments["decode_head"], list):
            return CascadeDecoder(len(arguments["decode_head"]), backbone, **arguments)
        return StockDecoder(backbone, **arguments)


def _channels_read(head: Mapping[str, Any], channels: Sequence[int]) -> int | list[int]:
    if head["type"] in HEADS:
        index = head_of(head).positions(len(channels))
    else:
        index = head.get("in_index", -1)
    return channels[index] if isinstance(index, int) else [channels[stage] for stage in index]
