"""Box heads that learn tight boxes from few images: a light cascade whose scores estimate IoU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from qd4v_core.models.features import Maps
from qd4v_dense.boxes.geometry import paired_iou
from qd4v_dense.det.neck import ChannelNorm

_CONTEXT = 1.3  # a head sees this many times a box's sides, so that its edges are in view
_RAMP = (0.4, 0.9)  # between these IoUs a box's target score rises from 0 to 1
_JITTERED, _JITTER = 32, 0.15  # copies of labelled boxes in each image; their error, of a side
_CLASS_WEIGHT, _GIOU_WEIGHT, _L1_WEIGHT = 2.0, 2.0, 0.25


class _Stage(nn.Module):
    """Pooled features (n, C, S, S) to class logits, and to one correction for each box."""

    def __init__(self, cfg: CfgNode, channels: int, weights: Sequence[float]) -> None:
        super().__init__()
        head, layers = cfg.MODEL.ROI_BOX_HEAD, list[nn.Module]()
        for _ in range(head.NUM_CONV):
            conv = nn.Conv2d(channels, head.CONV_DIM, 3, padding=1)
            layers += [conv, ChannelNorm(channels := head.CONV_DIM), nn.ReLU()]
        self.convs, layers = nn.Sequential(*layers), []
        width = channels * head.POOLER_RESOLUTION**2
        for _ in range(head.NUM_FC):
            layers += [nn.Linear(width, head.FC_DIM), nn.LayerNorm(width := head.FC_DIM), nn.ReLU()]
        self.hidden = nn.Sequential(*layers)
        self.logits = nn.Linear(width, cfg.MODEL.ROI_HEADS.NUM_CLASSES + 1)
        self.deltas = nn.Linear(width, 4)
        for last in (self.logits, self.deltas):
            nn.init.normal_(last.weight, std=0.001)
            nn.init.zeros_(last.bias)
        self.coder = Box2BoxTransform(tuple(weights))

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(self.convs(pooled).permute(0, 2, 3, 1).flatten(1))
        return self.logits(hidden).float(), self.deltas(hidden).float()


@ROI_HEADS_REGISTRY.register()
class QDROIHeads(StandardROIHeads):
    """Each stage corrects the boxes of the one before, and there is one for each entry of
    ``ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS``. The mask and keypoint heads are Detectron2's.
    """

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        heads = cfg.MODEL.ROI_HEADS
        limits = (heads.SCORE_THRESH_TEST, heads.NMS_THRESH_TEST, cfg.TEST.DETECTIONS_PER_IMAGE)
        return {**super().from_config(cfg, input_shape), "box_predictor": limits}

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        names, head = cfg.MODEL.ROI_HEADS.IN_FEATURES, cfg.MODEL.ROI_BOX_HEAD
        scales = [1 / input_shape[name].stride for name in names]
        pooling = (head.POOLER_RESOLUTION, scales, head.POOLER_SAMPLING_RATIO, head.POOLER_TYPE)
        each = cfg.MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS
        stages = nn.ModuleList(_Stage(cfg, input_shape[names[0]].channels, x) for x in each)
        return {"box_in_features": names, "box_pooler": ROIPooler(*pooling), "box_head": stages}

    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        """With inexact copies of the labelled boxes, so the heads need not wait for the RPN."""
        more = [Instances.cat([x, _jittered(y)]) for x, y in zip(proposals, targets, strict=True)]
        return super().label_and_sample_proposals(more, targets)

    def forward(
        self, images: Any, features: Maps, proposals: list[Instances], targets: Any = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        maps = [features[name] for name in self.box_in_features]
        if not self.training:
            return self.forward_with_given_boxes(features, self._find(maps, proposals)), {}
        proposals = self.label_and_sample_proposals(proposals, targets)
        boxes, losses = [x.proposal_boxes for x in proposals], {}
        for number, stage in enumerate(self.box_head):
            logits, deltas = stage(self.box_pooler(maps, list(map(_with_context, boxes))))
            before = Boxes.cat(boxes).tensor
            after = stage.coder.apply_deltas(deltas, before)
            own = self._losses(stage, logits, deltas, before, after, *_match(boxes, targets))
            losses.update({f"{name}_stage{number}": loss for name, loss in own.items()})
            boxes = _within(after.detach(), proposals)
        losses.update(self._forward_mask(features, proposals))
        return proposals, {**losses, **self._forward_keypoint(features, proposals)}

    def _losses(
        self,
        stage: _Stage,
        logits: Tensor,
        deltas: Tensor,
        before: Tensor,
        after: Tensor,
        ious: Tensor,
        wanted: Tensor,
        classes: Tensor,
    ) -> dict[str, Tensor]:
        near = ious >= _RAMP[0]
        count = near.sum().clamp(min=1)
        errors = deltas[near] - stage.coder.get_deltas(before[near], wanted[near])
        gious = generalized_box_iou_loss(after[near], wanted[near], reduction="sum")
        reached = paired_iou(after.detach(), wanted)
        quality = ((reached - _RAMP[0]) / (_RAMP[1] - _RAMP[0])).clamp(0, 1) * near
        logs = F.log_softmax(logits, dim=1)
        fit = quality * logs.gather(1, classes[:, None])[:, 0] + (1 - quality) * logs[:, -1]
        return {
            "loss_cls": -_CLASS_WEIGHT * fit.sum() / max(1, len(fit)),
            "loss_box_reg": (_GIOU_WEIGHT * gious + _L1_WEIGHT * errors.abs().sum()) / count,
        }

    def _find(self, maps: list[Tensor], proposals: list[Instances]) -> list[Instances]:
        boxes, chances = [x.proposal_boxes for x in proposals], []
        for stage in self.box_head:
            logits, deltas = stage(self.box_pooler(maps, list(map(_with_context, boxes))))
            boxes = _within(stage.coder.apply_deltas(deltas, Boxes.cat(boxes).tensor), proposals)
            chances.append(logits.softmax(dim=1))
        scores = torch.stack(chances).mean(dim=0).split([len(x) for x in boxes])
        sizes = [x.image_size for x in proposals]
        return fast_rcnn_inference([x.tensor for x in boxes], scores, sizes, *self.box_predictor)[0]


def _jittered(truth: Instances) -> Instances:
    corners = truth.gt_boxes.tensor
    if len(corners):
        corners = corners[torch.randint(len(corners), (_JITTERED,), device=corners.device)]
    sides = (corners[:, 2:] - corners[:, :2]).repeat(1, 2)
    moved = corners + sides * (_JITTER * torch.randn_like(corners)).clamp(-0.4, 0.4)
    logits = corners.new_zeros(len(corners))
    return Instances(truth.image_size, proposal_boxes=Boxes(moved), objectness_logits=logits)


def _with_context(boxes: Boxes) -> Boxes:
    margin = (_CONTEXT - 1) / 2 * (boxes.tensor[:, 2:] - boxes.tensor[:, :2])
    return Boxes(boxes.tensor + torch.cat([-margin, margin], dim=1))


def _within(corners: Tensor, images: Sequence[Instances]) -> list[Boxes]:
    """Split by image and clipped to it. Each keeps a pixel's area, so that none is dropped."""
    found = []
    for own, image in zip(corners.split([len(x) for x in images]), images, strict=True):
        sides = image.image_size[::-1]  # which are tensors in a trace
        size = torch.stack(sides).to(own) if torch.jit.is_tracing() else own.new_tensor(sides)
        start = torch.minimum(own[:, :2].clamp(min=0), size - 1)
        found.append(Boxes(torch.cat([start, own[:, 2:].minimum(size).maximum(start + 1)], dim=1)))
    return found


def _match(boxes: Sequence[Boxes], targets: Sequence[Instances]) -> list[Tensor]:
    """For each box, its best IoU with a labelled one, and that one's corners and class."""
    found = []
    for own, truth in zip(boxes, targets, strict=True):
        if len(truth):
            ious, best = pairwise_iou(truth.gt_boxes, own).max(dim=0)
            found.append((ious, truth.gt_boxes.tensor[best], truth.gt_classes[best]))
        else:
            nothing = own.tensor.new_zeros(len(own))
            found.append((nothing, own.tensor, nothing.long()))
    return [torch.cat(field) for field in zip(*found, strict=True)]
