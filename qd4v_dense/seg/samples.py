"""From logits to the masks in mmsegmentation's data samples."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.nn import functional as F

from qd4v_dense.pixels.probabilities import Calibrator
from qd4v_dense.pixels.tiles import Segmented, Tiling, Window, masks_by_tile


def mask_of(logits: Tensor) -> Tensor:
    return logits.max(dim=0).indices  # on a CPU, argmax can be ten times as slow


def restore(logits: Tensor, meta: Mapping[str, Any], align_corners: bool) -> Tensor:
    """Undo the padding, flip and resizing of the test pipeline, on (classes, H, W)."""
    left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
    logits = logits[:, top : logits.shape[1] - bottom, left : logits.shape[2] - right]
    logits, size = _unflipped(logits, meta), tuple(meta.get("ori_shape", logits.shape[1:]))
    if size == logits.shape[1:]:
        return logits
    return F.interpolate(logits[None], size, mode="bilinear", align_corners=align_corners)[0]


def attach(sample: SegDataSample, masks: Tensor, logits: Tensor | None = None) -> SegDataSample:
    """`masks` is the fusion's (1, H, W), or each branch's and then the fusion's."""
    sample.pred_sem_seg = PixelData(data=masks[-1:])
    if len(masks) > 1:
        sample.pred_outputs = PixelData(data=masks)
    if logits is not None:
        sample.seg_logits = PixelData(data=logits)
    return sample


def tiled_masks(
    model: Any,
    image: Tensor,
    sample: SegDataSample,
    tiling: Tiling,
    calibrator: Calibrator | None = None,
    keep_probabilities: bool = False,
) -> Segmented:
    """The masks are what `attach` takes. `image` is still in bytes, so that only a tile at a time
    is held as floats.
    """

    def segment(window: Window) -> Iterator[Tensor]:
        tile = image[:, window[0], window[1]]
        data = {"inputs": [tile], "data_samples": [SegDataSample()]}
        inputs = model.data_preprocessor(data, False)["inputs"]
        for logits in model.all_logits(inputs) if "gt_sem_seg" in sample else [model.fused(inputs)]:
            yield logits[0, :, : tile.shape[1], : tile.shape[2]]

    with torch.no_grad():
        masks, confidence, kept = masks_by_tile(
            segment, image.shape[1:], sample.ori_shape, tiling, calibrator, keep_probabilities
        )
    meta = sample.metainfo
    kept = None if kept is None else _unflipped(kept, meta)
    return Segmented(_unflipped(masks, meta), _unflipped(confidence, meta), kept)


def _unflipped(maps: Tensor, meta: Mapping[str, Any]) -> Tensor:
    if not meta.get("flip"):
        return maps
    return maps.flip(-1 if meta["flip_direction"] == "horizontal" else -2)
