"""A linear head for each output and their fusion, as an mmsegmentation decode head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from qd4v_dense.calibration import Calibration, Fusion
from qd4v_dense.heads import FusedHeads
from qd4v_pretrain.errors import require


@MODELS.register_module()
class QDHead(BaseDecodeHead):
    """Reads what `QDBackbone` gives. `QDSegmentor` fills in the first two arguments.

    Args:
        stage_channels: The channels of each of the backbone's stages.
        output_names: The backbone's outputs. Each gets a head.
        num_classes: As in any decode head.
        in_index: The stages that a head reads, ending with the last. The published head is (3,).
        balance: How far to favour rare classes, from 0 to 1, or ``'auto'`` (see `Calibration`).
        fusion: The fields of `Fusion`.
        loss_decode: As in any decode head. Only SGD uses it, once for each output.
    """

    def __init__(
        self,
        stage_channels: Sequence[int],
        output_names: Sequence[str],
        num_classes: int,
        in_index: Sequence[int] = (1, 2, 3),
        balance: float | str = "auto",
        fusion: Mapping[str, Any] | None = None,
        loss_decode: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        last = len(stage_channels) - 1
        index = [in_index] if isinstance(in_index, int) else list(in_index)
        valid = index == sorted(set(index) & set(range(last + 1))) and last in index
        expected = f"rising stage numbers from 0 to {last}, ending with {last}"
        require(valid, "model.decode_head.in_index", in_index, expected)
        valid = balance == "auto" or (isinstance(balance, int | float) and 0 <= balance <= 1)
        require(valid, "model.decode_head.balance", balance, "'auto', or from 0 to 1")
        channels = [stage_channels[i] for i in index]
        super().__init__(
            in_channels=channels,
            channels=1,
            num_classes=num_classes,
            out_channels=num_classes,
            in_index=index,
            input_transform="multiple_select",
            dropout_ratio=0,
            loss_decode=loss_decode or {"type": "CrossEntropyLoss", "avg_non_ignore": True},
            init_cfg=None,
        )
        del self.conv_seg
        self.output_names = list(output_names)
        self.balance, self.fusion = balance, Fusion(**(fusion or {}))
        self.heads = FusedHeads(channels, len(output_names), num_classes)
        used = self.fusion.used(output_names)
        self.heads.weights.zero_()[used] = 1 / len(used)

    def calibration(self) -> Calibration:
        return Calibration(self.heads, self.fusion, self.output_names, self.balance)

    def select(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The backbone's maps that the heads read."""
        return [*(inputs[i] for i in self.in_index[:-1]), *inputs[self.in_index[-1] :]]

    def logits(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each output's logits, on the finest grid that is read."""
        return self.heads(self.select(inputs))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return as_logits(self.heads.fuse(self.logits(inputs)))

    def loss(
        self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any
    ) -> dict[str, Tensor]:
        """The heads share nothing, so under the sum each trains as it would alone."""
        for sample in batch_data_samples:
            counts = torch.bincount(sample.gt_sem_seg.data.flatten(), minlength=self.num_classes)
            self.heads.class_pixels += counts[: self.num_classes]
        losses = {}
        for name, logits in zip(self.output_names, self.logits(inputs), strict=True):
            own = self.loss_by_feat(logits, batch_data_samples)
            losses.update({f"{name.replace(' ', '_')}.{key}": value for key, value in own.items()})
        return losses

    def predict(
        self, inputs: Sequence[Tensor], batch_img_metas: list[dict[str, Any]], test_cfg: Any
    ) -> Tensor:
        full = (self.predict_by_feat(logits, batch_img_metas) for logits in self.logits(inputs))
        return as_logits(self.heads.fuse(full))


def as_logits(probabilities: Tensor) -> Tensor:
    # Least-squares weights can be negative, and so can the sums that they give.
    return probabilities.clamp(min=1e-30).log()
