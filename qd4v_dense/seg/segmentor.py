"""An encoder-decoder that predicts with every output, and with their fusion, in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from qd4v_dense.grids import resize
from qd4v_dense.seg.head import as_logits
from qd4v_pretrain.errors import require


@MODELS.register_module()
class QDSegmentor(EncoderDecoder):
    """Joins a `QDBackbone` and a `QDHead`.

    The head's sizes and the preprocessor's statistics come from the backbone, so one config fits
    any checkpoint. A prediction also has ``pred_outputs``: each output's own mask (outputs, H, W).
    """

    def __init__(
        self,
        backbone: Mapping[str, Any],
        decode_head: Mapping[str, Any],
        data_preprocessor: Mapping[str, Any] | None = None,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        pretrained: None = None,
    ) -> None:
        mode = (test_cfg or {}).get("mode", "whole")
        require(mode == "whole", "model.test_cfg.mode", mode, "'whole'")
        require(pretrained is None, "model.pretrained", pretrained, "None: pass --backbone")
        super().__init__(backbone, decode_head, train_cfg=train_cfg, test_cfg=test_cfg)
        steps = self.backbone.spec.preprocessing
        self.data_preprocessor = MODELS.build(
            {
                "type": "SegDataPreProcessor",
                **({} if (data_preprocessor or {}).get("size") else {"size_divisor": 1}),
                **(data_preprocessor or {}),
                "mean": [255 * value for value in steps.mean],
                "std": [255 * value for value in steps.std],
                "bgr_to_rgb": True,
            }
        )

    def _init_decode_head(self, decode_head: Mapping[str, Any]) -> None:
        sizes = {
            "stage_channels": self.backbone.channels,
            "output_names": self.backbone.output_names,
        }
        super()._init_decode_head({**decode_head, **sizes})

    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None
    ) -> list[SegDataSample]:
        logits = self.decode_head.logits(self.extract_feat(inputs))
        samples = data_samples or [SegDataSample() for _ in inputs]
        for index, sample in enumerate(samples):
            self._fill(sample, [own[index, None] for own in logits], inputs.shape[-2:])
        return samples

    def _fill(self, sample: SegDataSample, logits: Sequence[Tensor], size: Sequence[int]) -> None:
        masks = []

        def at_full_size() -> Iterator[Tensor]:  # one at a time, since they are large
            for coarse in logits:
                full = _restore(resize(coarse, size), sample.metainfo)
                masks.append(full.max(dim=1).indices)  # on a CPU, argmax can be ten times as slow
                yield full

        fused = self.decode_head.heads.fuse(at_full_size())
        sample.seg_logits = PixelData(data=as_logits(fused[0]))
        sample.pred_sem_seg = PixelData(data=fused.max(dim=1).indices)
        sample.pred_outputs = PixelData(data=torch.cat(masks))


def _restore(logits: Tensor, meta: Mapping[str, Any]) -> Tensor:
    """Undo the padding, flip and resizing of the test pipeline."""
    left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
    logits = logits[..., top : logits.shape[-2] - bottom, left : logits.shape[-1] - right]
    if meta.get("flip"):
        logits = logits.flip(-1 if meta["flip_direction"] == "horizontal" else -2)
    return resize(logits, meta.get("ori_shape", logits.shape[-2:]))
