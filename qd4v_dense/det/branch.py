"""One member's detector: a GeneralizedRCNN less its backbone, under the same names."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, build_proposal_generator, build_roi_heads
from detectron2.modeling.roi_heads import select_foreground_proposals
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import mixed
from qd4v_core.models.features import Maps
from qd4v_dense.det.backbone import build_neck


class _Computed(Backbone):
    """Detectron2's FPN must own its backbone. This one is handed the maps, and passes them on."""

    def __init__(self, shapes: Mapping[str, ShapeSpec]) -> None:
        super().__init__()
        self.shapes = dict(shapes)

    def forward(self, maps: Maps) -> Maps:
        return maps

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes


class BranchDetector(nn.Module):
    """`shapes` has ``mask`` and ``keypoint`` where those are on. Their heads are run from here and
    not by the RoI heads, since in prediction they are also given the fused boxes.
    """

    def __init__(self, cfg: CfgNode, levels: Mapping[str, ShapeSpec], has_pyramid: bool) -> None:
        super().__init__()
        self.backbone = build_neck(cfg, _Computed(levels), has_pyramid)
        self.proposal_generator = build_proposal_generator(cfg, self.backbone.output_shape())
        self.roi_heads = build_roi_heads(cfg, self.backbone.output_shape())
        self.shapes = [x for x in ("mask", "keypoint") if cfg.MODEL[f"{x.upper()}_ON"]]
        self.roi_heads.mask_on = self.roi_heads.keypoint_on = False
        self.most_shapes, self.dropout = cfg.QD4V.SHAPES_PER_IMAGE, cfg.QD4V.DROPOUT

    def forward(
        self, images: ImageList, maps: Maps, truth: list[Instances] | None, dtype: torch.dtype
    ) -> Any:
        """The losses or, in prediction, the boxes and the features that they were found in."""
        if self.training and self.dropout:  # or the heads learn their few views by heart
            maps = {name: F.dropout2d(x, self.dropout) for name, x in maps.items()}
        with mixed(images.device, dtype):
            features = self.backbone(maps)
            proposals, proposal_losses = self.proposal_generator(images, features, truth)
            if dtype != torch.float32:  # RoIAlign takes nothing else
                features = {name: x.float() for name, x in features.items()}
            found, losses = self.roi_heads(images, features, proposals, truth)
            if not self.training:
                return found, features
            for kind in self.shapes:
                chosen = self._labelled(kind, found)
                pooled = self._pool(kind, features, [x.proposal_boxes for x in chosen])
                losses.update(getattr(self.roi_heads, f"{kind}_head")(pooled, chosen))
        return {**losses, **proposal_losses}

    def shape_logits(self, kind: str, features: Maps, boxes: Tensor, dtype: torch.dtype) -> Tensor:
        """For the boxes of one image: (n, classes or 1, S, S) or (n, keypoints, S, S)."""
        with mixed(boxes.device, dtype):
            pooled = self._pool(kind, features, [Boxes(boxes)])
            return getattr(self.roi_heads, f"{kind}_head").layers(pooled).float()

    def _pool(self, kind: str, features: Maps, boxes: Sequence[Boxes]) -> Tensor:
        maps = [features[name] for name in getattr(self.roi_heads, f"{kind}_in_features")]
        return getattr(self.roi_heads, f"{kind}_pooler")(maps, boxes)

    def _labelled(self, kind: str, sampled: list[Instances]) -> list[Instances]:
        """The positives, which are in random order, whose objects have this kind of label."""
        chosen = []
        for own in select_foreground_proposals(sampled, self.roi_heads.num_classes)[0]:
            if len(own) and kind == "keypoint":
                own = own[(own.gt_keypoints.tensor[..., 2] > 0).any(dim=1)]
            elif len(own):
                own = own[own.gt_masks.nonempty().to(own.gt_classes.device)]
            chosen.append(own[: self.most_shapes or None])
        return chosen
