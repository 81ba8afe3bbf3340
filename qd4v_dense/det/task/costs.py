"""A QDRCNN's parameters and multiply-adds, and the time that training takes."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from PIL import Image
from torch import nn

from qd4v_core.data.parts import Parts
from qd4v_core.models.costs import count_stages, counted, timed
from qd4v_core.models.features import Maps
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.box_heads import QDROIHeads
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.data.batches import Batches
from qd4v_dense.det.data.views import model_input
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.inference import working_size


@torch.no_grad()
def count_costs(model: QDRCNN, cfg: CfgNode, size: tuple[int, int]) -> dict[str, Any]:
    """For an image of this width and height, or one tile of it. A multiply-add is one FLOP. The
    trunk is what every branch needs, and ``output`` is the mean of the rest. A refiner is left
    out, as its cost depends on the objects.
    """
    backbone, step = model.backbone, model.size_divisor
    width, height = (math.ceil(side / step) * step for side in _passes(cfg, size)[0])
    sources = [{part.source for part in backbone.parts_of(own.values())} for own in model.reads]
    needed = [set(backbone.extractor.stages_for(own)) for own in sources]
    trunk = [stage for stage in set.intersection(*needed) if stage.in_trunk]
    _, each = count_stages(backbone.extractor, set().union(*sources), (height, width))
    flops = sum(each.values())
    for detector, levels in zip(model.detectors, backbone.levels, strict=True):
        maps = {}
        for name, level in levels.items():
            grid = (int(height // level.stride), int(width // level.stride))
            maps[name] = model.pixel_mean.new_zeros(1, level.channels, *grid)
        flops += counted(_run_heads, detector, maps, cfg)[1]

    own = [backbone, model.detectors]

    def divided(shared: int, total: int) -> dict[str, int]:
        return {"trunk": shared, "output": (total - shared) // len(needed), "all": total}

    return {
        "size": [width, height],
        "flops": divided(sum(each[stage.name] for stage in trunk), flops),
        "parameters": divided(_parameters(x.module for x in trunk), _parameters(own)),
    }


def _parameters(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for weight in nn.ModuleList(modules).parameters())


def _run_heads(detector: Any, maps: Maps, cfg: CfgNode) -> None:
    """The neck and the heads, given as many proposals and objects as they can have."""
    features = detector.backbone(maps)
    rpn, heads = detector.proposal_generator, detector.roi_heads
    rpn.rpn_head([features[name] for name in rpn.in_features])
    like = next(iter(features.values()))
    proposals = cfg.MODEL.RPN.POST_NMS_TOPK_TEST
    pooled = like.new_zeros(proposals, like.shape[1], *heads.box_pooler.output_size)
    if isinstance(heads, QDROIHeads):
        for stage in heads.box_head:
            stage(pooled)
    else:
        for head, last in zip(_listed(heads.box_head), _listed(heads.box_predictor), strict=True):
            last(head(pooled))
    for kind in detector.shapes:
        size = getattr(heads, f"{kind}_pooler").output_size
        pooled = like.new_zeros(cfg.TEST.DETECTIONS_PER_IMAGE, like.shape[1], *size)
        getattr(heads, f"{kind}_head").layers(pooled)


def _listed(module: nn.Module) -> list[Any]:
    """A cascade has several."""
    return list(module) if isinstance(module, nn.ModuleList) else [module]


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
    refining = scoring if model.refiner is not None else 0  # SAM takes about as long as the members
    return (trained * (training + scoring) + frozen * (extracting + scoring + refining)) / processes


@torch.no_grad()
def seconds_alone(model: QDRCNN, cfg: CfgNode, image: Image.Image) -> list[float]:
    """What each branch takes to find the boxes of this image, or of one tile of it."""
    entry = model_input(image, _passes(cfg, image.size)[0], cfg.INPUT.FORMAT)
    images = model.eval().images_of([entry])
    maps = model.maps_of(images)

    def detect(detector: nn.Module, reads: Mapping[str, str]) -> None:
        wanted = set(reads.values())
        started = model.backbone.start(images.tensor, wanted, model.dtype)
        model.backbone.finish(started, wanted, images.tensor.shape[2:])
        detector(images, {level: maps[name] for level, name in reads.items()}, None, model.dtype)

    branches = zip(model.detectors, model.reads, strict=True)
    return [timed(partial(detect, *branch), model.device)[1] for branch in branches]


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    """Of a second call, since the first one prepares kernels."""
    timed(work, device)
    return timed(work, device)[1]


def _passes(cfg: CfgNode, size: tuple[int, int]) -> list[tuple[int, int]]:
    """The width and height of each input that predicting such an image takes."""
    if (tiling := tiling_of(cfg)).cuts(size):
        return [tile.seen_at for tile in tiling.tiles(size)]
    return [working_size(cfg, size)]
