"""Our heads, as mmsegmentation decode heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor

from qd4v_core.errors import require
from qd4v_core.settings import checked
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.heads import LinearHead
from qd4v_dense.pixels.student.head import PyramidHead

READ_THE_IMAGE = ("QDDetailHead", "QDPyramidHead")


def require_stages(in_index: Any) -> list[int]:
    index = list(in_index) if isinstance(in_index, list | tuple) else [in_index]
    valid = index == [stage for stage in range(4) if stage in index] and 3 in index
    expected = "rising stage numbers from 0 to 3, ending with 3"
    require(valid, "model.decode_head.in_index", in_index, expected)
    return index


@MODELS.register_module()
class QDHead(BaseDecodeHead):
    """Batch norm and a 1x1 convolution, on one stage or several.

    Args:
        in_channels: Of each stage that is read. `QDSegmentor` fills it in.
        in_index: The stages that are read, ending with the last. The published head is (3,).
        norm_eval: Keep the batch-norm statistics, as solved heads need if they train further.
        num_classes, loss_decode: As in any decode head. Only SGD uses the loss.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        in_index: Sequence[int] = (1, 2, 3),
        norm_eval: bool = False,
        loss_decode: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        norm_eval = checked("model.decode_head.norm_eval", norm_eval, bool)
        super().__init__(
            in_channels=list(in_channels),
            channels=1,
            num_classes=num_classes,
            out_channels=num_classes,
            in_index=require_stages(in_index),
            input_transform="multiple_select",
            dropout_ratio=0,
            loss_decode=loss_decode or {"type": "CrossEntropyLoss"},
            init_cfg=None,
        )
        del self.conv_seg
        self.linear, self.norm_eval = LinearHead(in_channels, num_classes), norm_eval

    def train(self, mode: bool = True) -> QDHead:
        super().train(mode)
        self.linear.train(mode and not self.norm_eval)
        return self

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.linear(self._transform_inputs(inputs))


@MODELS.register_module()
class QDDetailHead(BaseDecodeHead):
    """One hidden layer over every map that it is given, and over a patch of the image.

    Args:
        in_channels: Of each map. `QDSegmentor` fills it in. If the last is 3, that map is the
            image, as a `QDBackbone` with ``detail`` gives it.
        channels: Of the hidden layer.
        stride: Of the logits, in the image's pixels. 2 takes a quarter of the time of 1.
        num_classes, loss_decode: As in any decode head. Only SGD uses the loss.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        channels: int = 128,
        stride: int = 1,
        loss_decode: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        channels = checked("model.decode_head.channels", channels, int, ge=1)
        stride = checked("model.decode_head.stride", stride, int, ge=1, le=8)
        super().__init__(
            in_channels=list(in_channels),
            channels=channels,
            num_classes=num_classes,
            out_channels=num_classes,
            in_index=list(range(len(in_channels))),
            input_transform="multiple_select",
            dropout_ratio=0,
            loss_decode=loss_decode or {"type": "CrossEntropyLoss"},
            init_cfg=None,
        )
        del self.conv_seg
        self.layers = DetailHead(in_channels, num_classes, channels, stride)

    def forward(self, inputs: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.layers(self._transform_inputs(inputs), dtype)


@MODELS.register_module()
class QDPyramidHead(BaseDecodeHead):
    """The small student's: a light decoder over four maps and the image.

    Args:
        in_channels: Of the four maps, and then 3. `QDSegmentor` fills it in.
        stride: Of the logits, in the image's pixels: 1 or 2.
        num_classes, loss_decode: As in any decode head. Only SGD uses the loss.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        stride: int = 2,
        loss_decode: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        stride = checked("model.decode_head.stride", stride, Literal[1, 2])
        super().__init__(
            in_channels=[*in_channels[:4], in_channels[-1]],
            channels=1,
            num_classes=num_classes,
            out_channels=num_classes,
            in_index=[0, 1, 2, 3, -1],
            input_transform="multiple_select",
            dropout_ratio=0,
            loss_decode=loss_decode or {"type": "CrossEntropyLoss"},
            init_cfg=None,
        )
        del self.conv_seg
        self.layers = PyramidHead(in_channels, num_classes, stride)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.layers(self._transform_inputs(inputs))
