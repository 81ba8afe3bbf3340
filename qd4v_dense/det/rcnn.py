"""The meta-architecture: one backbone pass, a Faster R-CNN on each branch, and their fusion."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    Backbone,
    build_proposal_generator,
    build_roi_heads,
    detector_postprocess,
)
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_dense.boxes.fusion import BoxFusion
from qd4v_dense.data.boxes.records import Detections
from qd4v_dense.det.backbone import QDBackbone, build_qd_backbone, pyramid, shapes_of
from qd4v_dense.det.fast_layers import use_fast_layers
from qd4v_pretrain.core.errors import require
from qd4v_pretrain.models.features import Maps

BatchedInputs = Sequence[Mapping[str, Any]]


class _Computed(Backbone):
    """Detectron2's FPN must own its backbone. This one is handed the maps, and passes them on."""

    def __init__(self, shapes: Mapping[str, ShapeSpec]) -> None:
        super().__init__()
        self.shapes = dict(shapes)

    def forward(self, maps: Maps) -> Maps:
        return maps

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes


class _Detector(nn.Module):
    """A GeneralizedRCNN less its ResNet, under the same names."""

    def __init__(self, cfg: CfgNode, shapes: Mapping[str, ShapeSpec]) -> None:
        super().__init__()
        self.backbone = pyramid(cfg, _Computed(shapes), LastLevelMaxPool())
        self.proposal_generator = build_proposal_generator(cfg, self.backbone.output_shape())
        self.roi_heads = build_roi_heads(cfg, self.backbone.output_shape())

    def forward(self, images: ImageList, maps: Maps, truth: list[Instances] | None) -> Any:
        features = self.backbone(maps)
        proposals, proposal_losses = self.proposal_generator(images, features, truth)
        found, losses = self.roi_heads(images, features, proposals, truth)
        return {**losses, **proposal_losses} if self.training else found


@META_ARCH_REGISTRY.register()
class QDRCNN(nn.Module):
    """Takes and gives what GeneralizedRCNN does. Losses are numbered by branch, as ``loss_cls/0``.
    A prediction's ``instances`` are the fused boxes, and its ``outputs`` each detector's own.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: QDBackbone,
        detectors: Sequence[nn.Module],
        fusion: BoxFusion,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
    ) -> None:
        super().__init__()
        self.backbone, self.fusion = backbone, fusion
        self.detectors: Any = nn.ModuleList(map(use_fast_layers, detectors))
        pairs: Any = zip(backbone.levels, self.detectors, strict=True)
        # The names of the maps that each detector reads, by Detectron2's names for them.
        self.reads = [{k: own[k].name for k in x.backbone.in_features} for own, x in pairs]
        self._wanted = {name for own in self.reads for name in own.values()}
        self.size_divisor = math.lcm(32, backbone.size_divisibility or 1)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(3, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(3, 1, 1), False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        for key in ("MASK_ON", "KEYPOINT_ON"):
            require(not cfg.MODEL[key], f"MODEL.{key}", True, "False: QDRCNN fuses boxes only")
        levels = list(cfg.MODEL.FPN.IN_FEATURES)
        require(levels[-1:] == ["res5"], "MODEL.FPN.IN_FEATURES", levels, "levels up to res5")
        backbone = build_qd_backbone(cfg)
        count, most = len(backbone.levels), cfg.TEST.DETECTIONS_PER_IMAGE
        return {
            "backbone": backbone,
            "detectors": [_Detector(cfg, shapes_of(own)) for own in backbone.levels],
            "fusion": BoxFusion(count, cfg.QD4V.FUSION.IOU_THRESH, most),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(self, inputs: BatchedInputs) -> Any:
        """An input that has ``maps``, from `frozen_maps`, skips the frozen layers."""
        images = self._images(inputs)
        if "maps" in inputs[0]:
            started = _join([entry["maps"] for entry in inputs])
        else:
            started = self.backbone.start(images.tensor, self._wanted)
        maps = self.backbone.finish(started, self._wanted)
        truth = [x["instances"].to(self.device) for x in inputs] if self.training else None
        results = [
            detector(images, {level: maps[name] for level, name in reads.items()}, truth)
            for detector, reads in zip(self.detectors, self.reads, strict=True)
        ]
        if self.training:
            return {f"{k}/{i}": v for i, losses in enumerate(results) for k, v in losses.items()}
        return [self._fuse(entry, found) for entry, *found in zip(inputs, *results, strict=True)]

    def frozen_maps(self, entry: Mapping[str, Any]) -> Maps:
        """All that later layers read of one input, which is padded as it would be alone."""
        return self.backbone.start(self._images([entry]).tensor, self._wanted)

    def _images(self, inputs: BatchedInputs) -> ImageList:
        images = [(x["image"].to(self.device) - self.pixel_mean) / self.pixel_std for x in inputs]
        return ImageList.from_tensors(images, self.size_divisor)

    def _fuse(self, entry: Mapping[str, Any], found: Sequence[Instances]) -> dict[str, Any]:
        height, width = found[0].image_size
        size = entry.get("height", height), entry.get("width", width)
        outputs = [detector_postprocess(instances, *size) for instances in found]
        corners, scores, classes = self.fusion(list(map(as_detections, outputs)))
        fused = Instances(size, pred_boxes=Boxes(corners), scores=scores, pred_classes=classes)
        return {"instances": fused, "outputs": outputs}


def as_detections(instances: Instances) -> Detections:
    return Detections(instances.pred_boxes.tensor, instances.scores, instances.pred_classes)


def _join(each: Sequence[Maps]) -> Maps:
    joined = {}
    for name in each[0]:
        maps = [one[name] for one in each]
        height, width = (max(x.shape[axis] for x in maps) for axis in (2, 3))
        padded = [F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2])) for x in maps]
        joined[name] = torch.cat(padded).contiguous(memory_format=torch.channels_last)
    return joined
