"""Swaps parts of a Faster R-CNN for ones that give the same values sooner."""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead
from torch import Tensor, nn

from qd4v_dense.boxes.roi_align import roi_align


def use_fast_layers(detector: Any) -> nn.Module:
    """In place, and channels last. The state dict keeps its names."""
    for module in list(detector.modules()):
        if isinstance(module, ROIPooler):
            for level, old in enumerate(module.level_poolers):
                if type(old) is ROIAlign:
                    geometry = (old.output_size, old.spatial_scale, old.sampling_ratio, old.aligned)
                    module.level_poolers[level] = _ROIAlign(*geometry)
        if type(module) is RPN:
            module.__class__ = _Proposals
        if type(module) is KRCNNConvDeconvUpsampleHead:
            module.__class__ = _Heatmaps
    return detector.to(memory_format=torch.channels_last)


def _applies(x: Tensor) -> bool:
    plain = not (torch.jit.is_tracing() or torch.jit.is_scripting())
    return x.device.type == "cpu" and x.dtype == torch.float32 and plain


class _Proposals(RPN):
    """A step's detectors have the same anchors and the same truth, so the first matches them for
    all, and leaves the result on that truth. Each still draws its own sample.
    """

    def label_and_sample_anchors(self, anchors: Any, truth: list[Any]) -> tuple[Any, Any]:
        if not hasattr(truth[0], "_matched"):
            truth[0]._matched = super().label_and_sample_anchors(anchors, truth)
        labels, boxes = truth[0]._matched
        return [RPN._subsample_labels(self, own.clone()) for own in labels], boxes

    def _subsample_labels(self, labels: Tensor) -> Tensor:
        return labels


class _Heatmaps(KRCNNConvDeconvUpsampleHead):
    def layers(self, x: Tensor) -> Tensor:
        return super().layers(x).contiguous()  # its loss cannot take channels last


class _ROIAlign(ROIAlign):
    def forward(self, maps: Tensor, rois: Tensor) -> Tensor:
        if not (len(rois) and _applies(maps)):
            return super().forward(maps, rois)
        geometry = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return roi_align(maps, rois, *geometry)
