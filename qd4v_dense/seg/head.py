"""Our heads, as mmsegmentation decode heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor

from qd4v_dense.pixels.decoders import Layers, head_of, run_layers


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

    def train(self, mode: bool = True) -> OwnDecodeHead:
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
class QDPyramidHead(OwnDecodeHead):
    kind = "QDPyramidHead"
