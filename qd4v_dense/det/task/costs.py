"""A QDRCNN's parameters and multiply-adds, counted by fvcore, and the time that training takes."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn import FlopCountAnalysis, parameter_count
from fvcore.nn.jit_handles import elementwise_flop_counter, get_shape
from PIL import Image
from torch import Tensor, nn

from qd4v_core.data.roles import Parts
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.box_heads import QDROIHeads
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.inference import working_size


class _Arithmetic(nn.Module):
    """The backbone and the detectors, given as many proposals and objects as they can have."""

    def __init__(self, model: QDRCNN, cfg: CfgNode) -> None:
        super().__init__()
        self.backbone, self.detectors, self.reads = model.backbone, model.detectors, model.reads
        self.proposals, self.most = cfg.MODEL.RPN.POST_NMS_TOPK_TEST, cfg.TEST.DETECTIONS_PER_IMAGE

    def forward(self, images: Tensor) -> list[Tensor]:
        wanted = {name for own in self.reads for name in own.values()}
        maps = self.backbone.finish(self.backbone.start(images, wanted), wanted, images.shape[2:])
        results = []
        for detector, reads in zip(self.detectors, self.reads, strict=True):
            features = detector.backbone({level: maps[name] for level, name in reads.items()})
            results += self._heads(detector, features)
        return results

    def _heads(self, detector: Any, features: dict[str, Tensor]) -> list[Tensor]:
        rpn, heads, like = (
            detector.proposal_generator,
            detector.roi_heads,
            next(iter(features.values())),
        )
        logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
        results = [*logits, *deltas]
        pooled = like.new_zeros(self.proposals, int(like.shape[1]), *heads.box_pooler.output_size)
        if isinstance(heads, QDROIHeads):
            results += [x for stage in heads.box_head for x in stage(pooled)]
        else:
            for head, last in zip(
                *map(_listed, (heads.box_head, heads.box_predictor)), strict=True
            ):
                results += last(head(pooled))
        for kind in detector.shapes:
            size = getattr(heads, f"{kind}_pooler").output_size
            pooled = like.new_zeros(self.most, int(like.shape[1]), *size)
            results.append(getattr(heads, f"{kind}_head").layers(pooled))
        return results


def _listed(module: nn.Module) -> list[Any]:
    """A cascade has several."""
    return list(module) if isinstance(module, nn.ModuleList) else [module]


def _attention(inputs: list[Any], outputs: list[Any]) -> int:
    queries, keys = (get_shape(x) for x in inputs[:2])
    return 2 * math.prod(queries) * keys[-2]


@torch.no_grad()
def count_costs(model: QDRCNN, cfg: CfgNode, size: tuple[int, int]) -> dict[str, Any]:
    """For an image of this width and height, or one tile of it. As in fvcore, a multiply-add is one
    FLOP. The trunk is what every branch needs, and ``output`` is the mean of the rest.
    """
    step, whole = model.size_divisor, _Arithmetic(model, cfg)
    width, height = (-(-side // step) * step for side in _passes(cfg, size)[0])
    analysis = FlopCountAnalysis(whole, torch.zeros(1, 3, height, width, device=model.device))
    # For ViTs. fvcore counts five operations for a layer norm too, but in at most five dimensions.
    analysis.set_op_handle("aten::layer_norm", elementwise_flop_counter(5))
    analysis.set_op_handle("aten::scaled_dot_product_attention", _attention)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flops = analysis.by_module()
    backbone, names = model.backbone, {module: name for name, module in whole.named_modules()}
    sources = ({part.source for part in backbone.parts_of(own.values())} for own in model.reads)
    needed = [set(backbone.extractor.stages_for(own)) for own in sources]
    shared = {names[stage.module] for stage in set.intersection(*needed) if stage.in_trunk}
    costs = dict[str, Any](size=[width, height])
    for name, count in (("flops", flops), ("parameters", parameter_count(whole))):
        trunk, total = int(sum(count[module] for module in shared)), int(count[""])
        costs[name] = {"trunk": trunk, "output": (total - trunk) // len(needed), "all": total}
    return costs


def seconds_needed(batches: Batches, parts: Parts[GroundTruth], processes: int) -> float:
    """From the time of one batch's frozen layers, and of its step. It leaves no gradients."""
    cfg, model, schedule = batches.cfg, batches.model, batches.schedule
    views = schedule.views(0)[::processes]
    entries = list(batches.reader.read(views, 0))

    def extract() -> None:
        for entry in entries:
            entry["maps"] = model.frozen_maps(entry)

    def step() -> None:
        with EventStorage():
            torch.stack([*model.train()(entries).values()]).sum().backward()
        model.zero_grad()

    pixels = sum(math.prod(schedule.size_of(view)) for view in views)
    frozen, trained = (_seconds(x, model.device) / pixels for x in (extract, step))
    shown = [x for i in range(batches.first, cfg.SOLVER.MAX_ITER) for x in schedule.views(i)]
    kept = batches.to_keep() * comm.get_world_size()  # under torchrun it has only its own share
    made = [*kept, *(view for view in shown if view.image >= batches.room)]
    scored = [
        x
        for truth in (*parts.held_out, *parts.report, *parts.out_of_fold)
        for x in _passes(cfg, truth.size)
    ]
    each = (map(schedule.size_of, shown), map(schedule.size_of, made), scored)
    training, extracting, scoring = (sum(map(math.prod, sizes)) for sizes in each)
    training *= max(1, len(parts.folds))
    return (trained * training + frozen * extracting) / processes + (frozen + trained) * scoring


@torch.no_grad()
def seconds_alone(model: QDRCNN, cfg: CfgNode, image: Image.Image) -> list[float]:
    """What each branch takes to find the boxes of this image, or of one tile of it."""
    entry = model_input(image, _passes(cfg, image.size)[0], cfg.INPUT.FORMAT)
    images, seconds = model.eval().images_of([entry]), []
    maps = model.maps_of(images)
    for detector, reads in zip(model.detectors, model.reads, strict=True):
        start, wanted = time.perf_counter(), set(reads.values())
        started = model.backbone.start(images.tensor, wanted, model.dtype)
        model.backbone.finish(started, wanted, images.tensor.shape[2:])
        detector(images, {level: maps[name] for level, name in reads.items()}, None, model.dtype)
        torch.zeros(1, device=model.device).item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return seconds


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    """Of a second call, since the first one prepares kernels."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        torch.zeros(1, device=device).item()  # waits for a GPU
    return time.perf_counter() - start


def _passes(cfg: CfgNode, size: tuple[int, int]) -> list[tuple[int, int]]:
    """The width and height of each input that predicting such an image takes."""
    if (tiling := tiling_of(cfg)).cuts(size):
        return [tile.seen_at for tile in tiling.tiles(size)]
    return [working_size(cfg, size)]
