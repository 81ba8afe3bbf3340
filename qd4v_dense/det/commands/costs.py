"""A QDRCNN's parameters and multiply-adds, counted by fvcore."""

import math
import warnings
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from fvcore.nn import FlopCountAnalysis, parameter_count
from fvcore.nn.jit_handles import elementwise_flop_counter, get_shape
from torch import Tensor, nn

from qd4v_dense.det.rcnn import QDRCNN


class _Arithmetic(nn.Module):
    """The trunk and the first branch's detector, given as many proposals as it can have."""

    def __init__(self, model: QDRCNN, proposals: int) -> None:
        super().__init__()
        self.backbone = model.backbone
        self.detector, self.reads, self.proposals = model.detectors[0], model.reads[0], proposals

    def forward(self, images: Tensor) -> list[Tensor]:
        wanted = self.reads.values()
        maps = self.backbone.finish(self.backbone.start(images, wanted), wanted)
        detector = self.detector
        features = detector.backbone({level: maps[name] for level, name in self.reads.items()})
        rpn, heads = detector.proposal_generator, detector.roi_heads
        logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
        channels = next(iter(features.values())).shape[1]
        pooled = images.new_zeros(self.proposals, channels, *heads.box_pooler.output_size)
        results = [*logits, *deltas]
        stages = (_listed(heads.box_head), _listed(heads.box_predictor))
        for head, predictor in zip(*stages, strict=True):
            results += predictor(head(pooled))
        return results


def _listed(module: nn.Module) -> list[Any]:
    """A cascade has several."""
    return list(module) if isinstance(module, nn.ModuleList) else [module]


def _attention(inputs: list[Any], outputs: list[Any]) -> int:
    queries, keys = (get_shape(x) for x in inputs[:2])
    return 2 * math.prod(queries) * keys[-2]


@torch.no_grad()
def count_costs(model: QDRCNN, cfg: CfgNode, size: tuple[int, int]) -> dict[str, Any]:
    """For an image of this width and height. As in fvcore, a multiply-add is one FLOP."""
    sides = (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    shape = ResizeShortestEdge.get_output_shape(*size[::-1], *sides)
    height, width = (max(1, -(-side // model.size_divisor)) * model.size_divisor for side in shape)
    one = _Arithmetic(model, cfg.MODEL.RPN.POST_NMS_TOPK_TEST)
    analysis = FlopCountAnalysis(one, torch.zeros(1, 3, height, width, device=model.device))
    # For ViTs. fvcore counts five operations for a layer norm too, but in at most five dimensions.
    analysis.set_op_handle("aten::layer_norm", elementwise_flop_counter(5))
    analysis.set_op_handle("aten::scaled_dot_product_attention", _attention)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flops = analysis.by_module()
    extractor, costs = one.backbone.extractor, dict[str, Any](size=[width, height])
    first = [x.module for x in extractor.stages_for(one.backbone.maps_for(one.reads.values()))]
    weights = sum(x.numel() for module in (*first, one.detector) for x in module.parameters())
    for name, count, total in (
        ("flops", flops, flops[""]),
        ("parameters", parameter_count(one), weights),
    ):
        trunk = int(extractor.of_trunk(count, one))
        each = int(total) - trunk
        costs[name] = {"trunk": trunk, "output": each, "all": trunk + each * len(model.detectors)}
    return costs
