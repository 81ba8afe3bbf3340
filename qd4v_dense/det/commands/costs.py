"""A QDRCNN's parameters and multiply-adds, counted by fvcore."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from fvcore.nn import FlopCountAnalysis, parameter_count
from torch import Tensor, nn

from qd4v_dense.det.rcnn import QDRCNN, SIZE_DIVISOR


class _Arithmetic(nn.Module):
    """The trunk and the first output's detector, given as many proposals as it can have."""

    def __init__(self, model: QDRCNN, proposals: int) -> None:
        super().__init__()
        self.trunk, self.branch = model.backbone.trunk, model.backbone.branches[0]
        self.detector, self.proposals = model.detectors[0], proposals
        self.levels = list(model.backbone.levels)

    def forward(self, pictures: Tensor) -> list[Tensor]:
        maps, detector = self.trunk(pictures), self.detector
        for stage in self.branch:
            maps.append(stage(maps[-1]))
        features = detector.backbone(dict(zip(self.levels, maps, strict=True)))
        rpn, heads = detector.proposal_generator, detector.roi_heads
        logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
        channels = next(iter(features.values())).shape[1]
        pooled = pictures.new_zeros(self.proposals, channels, *heads.box_pooler.output_size)
        results = [*logits, *deltas]
        stages = (_listed(heads.box_head), _listed(heads.box_predictor))
        for head, predictor in zip(*stages, strict=True):
            results += predictor(head(pooled))
        return results


def _listed(module: nn.Module) -> list[Any]:
    """A cascade has several."""
    return list(module) if isinstance(module, nn.ModuleList) else [module]


@torch.no_grad()
def count_costs(model: QDRCNN, cfg: CfgNode, size: tuple[int, int]) -> dict[str, Any]:
    """For a picture of this width and height. As in fvcore, a multiply-add is one FLOP."""
    sides = (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    shape = ResizeShortestEdge.get_output_shape(*size[::-1], *sides)
    height, width = (max(1, -(-side // SIZE_DIVISOR)) * SIZE_DIVISOR for side in shape)
    one = _Arithmetic(model, cfg.MODEL.RPN.POST_NMS_TOPK_TEST)
    analysis = FlopCountAnalysis(one, torch.zeros(1, 3, height, width, device=model.device))
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        counts = {"flops": analysis.by_module(), "parameters": parameter_count(one)}
    costs: dict[str, Any] = {"size": [width, height]}
    for name, count in counts.items():
        trunk, each = int(count["trunk"]), int(count[""] - count["trunk"])
        costs[name] = {"trunk": trunk, "output": each, "all": trunk + each * len(model.detectors)}
    return costs
