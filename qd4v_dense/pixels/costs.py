"""What each subset of a segmenter's branches costs, in multiply-adds and in time, and a run."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qd4v_core.data.parts import Parts
from qd4v_core.models.costs import count_stages, counted, timed
from qd4v_core.models.features import cast
from qd4v_core.models.shapes import on_shapes
from qd4v_dense.pixels.backbone import IMAGE
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.detail_fitting import BATCH
from qd4v_dense.pixels.detail_head import DetailHead
from qd4v_dense.pixels.families import count_views
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.segmenter import Segmenter

FORMAT = 2
_ENOUGH_SECONDS = 0.03
_TIMED_PIXELS = 250_000
_SQUARE, _DECODER_STEP = 512, 12  # a decoder's step takes as long as so many square products

Each = Mapping[str | int, float]  # of each stage by its name, and of each decoder by its number


def working_size(model: Segmenter, size: Sequence[int]) -> list[int]:
    """An input's height and width, or those of one tile of it."""
    large = model.tiling.cuts(size)
    return [min(side, model.tiling.side) if large else side for side in size]


def count_flops(model: Segmenter, size: Sequence[int]) -> Callable[[Iterable[int]], float]:
    """The multiply-adds of any subset of the branches."""
    return partial(_total, model, _known(_count, model, size))


def _known(
    measure: Callable[[Segmenter, Sequence[int]], Each], model: Segmenter, size: Sequence[int]
) -> Each:
    """A run asks several times, and measuring takes a second or two."""
    key = (measure.__name__, *size, model.device)
    if key not in model.costs:
        model.costs[key] = measure(model, size)
    return model.costs[key]


def _total(model: Segmenter, each: Each, branches: Iterable[int]) -> float:
    """Branches that share a stage pay for it once."""
    chosen = list(branches)
    read = {level.name for i in chosen for level in model.backbone.levels[i]}
    stages = model.backbone.extractor.stages_for(read)
    return sum(each[stage.name] for stage in stages) + sum(each[i] for i in chosen)


@torch.no_grad()
def _count(model: Segmenter, size: Sequence[int]) -> Each:
    extractor = model.backbone.extractor
    maps, stages = count_stages(extractor, [stage.name for stage in extractor.stages()], size)
    maps[IMAGE.name] = torch.empty(1, 3, *size, device="meta")
    each = dict[str | int, float](stages.items())
    for branch, levels in enumerate(model.backbone.levels):
        decoder = model.decoders[branch]
        own = [maps[level.name] for level in levels]
        if isinstance(decoder.layers, DetailHead | ConvHead):
            read = [own[index] for index in decoder.in_index]
            with torch.enable_grad():  # for its plain form
                _, each[branch] = counted(on_shapes, decoder.layers, read)
        else:  # a stock head may need values
            own = [torch.zeros(x.shape, device=model.device) for x in own]
            _, each[branch] = counted(decoder.logits, own, size)
    return each


@torch.no_grad()
def _time(model: Segmenter, size: Sequence[int]) -> Each:
    backbone, device = model.backbone, model.device
    dtype = backbone.dtype_on(device)
    image = torch.rand(1, 3, *size, device=device)
    maps = {**backbone.extractor.prepare(image), IMAGE.name: image}
    each: dict[str | int, float] = {}
    stages = backbone.extractor.stages()
    copies = backbone.extractor.faster(stages, dtype)
    for stage in stages:
        work = partial(copies[stage.name], cast(maps[stage.source], dtype))
        maps[stage.name], each[stage.name] = _fastest(work, device)

    def segment(branch: int) -> Tensor:
        own = [maps[level.name].float() for level in backbone.levels[branch]]
        return model.decoders[branch].logits(own, size, dtype).softmax(dim=1)

    for branch in range(len(backbone.levels)):
        _, each[branch] = _fastest(partial(segment, branch), device)
    return each


def _fastest(work: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    """Short work is repeated, and its fastest call is taken."""
    times: list[float] = []
    while sum(times) < _ENOUGH_SECONDS and len(times) < 5:
        result, seconds = timed(work, device)
        times.append(seconds)
    return result, min(times)


def cost_subsets(
    model: Segmenter, subsets: Sequence[Mapping[str, Any]], size: Sequence[int]
) -> dict[str, Any]:
    """The contents of ``subsets.json``, for an input of this height and width."""
    size = working_size(model, size)
    flops = count_flops(model, size)
    seconds = _known(_time, model, size)
    rows = []
    for subset in subsets:
        own = [model.fuser.names.index(name) for name in subset["branches"]]
        row = {key: value for key, value in subset.items() if key != "calibration"}
        milliseconds = 1000 * _total(model, seconds, own)
        rows.append({**row, "flops": int(flops(own)), "milliseconds": milliseconds})
    on_gpu = model.device.type == "cuda"
    where = torch.cuda.get_device_name(model.device) if on_gpu else "the CPU"
    return {"format": FORMAT, "size": size[::-1], "device": where, "subsets": rows}


def seconds_needed(
    model: Segmenter,
    size: Sequence[int],
    parts: Parts[Any],
    settings: SolverSettings,
    processes: int,
    unlabelled: int = 0,
) -> float:
    """From the time of one image, and of the product that a step of training mostly is."""
    shrink = min(1, math.sqrt(_TIMED_PIXELS / math.prod(size)))
    seen = [math.ceil(side * shrink) for side in size]
    each = _known(_time, model, seen)
    everyone = range(len(model.decoders))
    scale = math.prod(size) / math.prod(seen)
    whole = scale * _total(model, each, everyone)
    backbones = whole - scale * sum(each[i] for i in everyone)
    tried = settings.families("auto") if settings.views else []
    views = 1 + len(tried) + count_views([*tried, *settings.families(True)], settings.views)
    passes = (len(parts.fit) + len(parts.held_out)) * views * backbones + len(parts.report) * whole
    passes += unlabelled * (whole + len(parts.folds) * (whole - backbones))
    passes = passes / processes + 2 * whole

    device = model.device
    pixel_heads = [i for i in everyone if i not in model.convolutional]
    columns = sum(level.channels for i in pixel_heads for level in model.backbone.levels[i])
    batch = torch.ones(BATCH, columns, device=device, dtype=model.backbone.dtype_on(device))
    _, product = _fastest(lambda: batch @ batch[:128].T, device)
    step = 3 * product + 0.005 * len(pixel_heads)
    fits = (1.5 if settings.refit else 1) + 0.7 * len(parts.folds)
    seconds = step * settings.steps * fits
    if model.convolutional:
        square = torch.ones(_SQUARE, _SQUARE, device=device)
        _, product = _fastest(lambda: square @ square, device)
        steps = len(model.convolutional) * settings.decoder_steps * (1 + 0.6 * len(parts.folds))
        seconds += steps * (_DECODER_STEP * product + 0.01)
    return 1.2 * passes + (2 if unlabelled else 1) * seconds
