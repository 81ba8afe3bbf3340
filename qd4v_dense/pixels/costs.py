"""What each subset of a segmenter's branches costs, in multiply-adds and in time, and a run."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from qd4v_core.data.roles import Parts
from qd4v_dense.pixels.detail_fitting import BATCH
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.seg.decoders import decode
from qd4v_dense.seg.head import QDDetailHead

FORMAT = 1
_ENOUGH_SECONDS = 0.03
_TIMED_PIXELS = 250_000


class Costs:
    """Of each stage, by its name, and of each branch's decoder, by its number. Branches that
    share a stage pay for it once.
    """

    def __init__(self, model: Any, each: Mapping[str | int, float]) -> None:
        self.backbone, self.each = model.backbone, each

    def __call__(self, branches: Iterable[int]) -> float:
        chosen = list(branches)
        read = {level.name for i in chosen for level in self.backbone.levels[i]}
        stages = self.backbone.extractor.stages_for(read)
        return sum(self.each[x.name] for x in stages) + sum(self.each[i] for i in chosen)


_Measure = Callable[[Any, Sequence[int]], Costs]


def _once(measure: _Measure) -> _Measure:
    """For each model, size and device. A run asks several times, and each takes a second or two."""
    known: WeakKeyDictionary[Any, dict[object, Costs]] = WeakKeyDictionary()

    @wraps(measure)
    def recall(model: Any, size: Sequence[int]) -> Costs:
        own, key = known.setdefault(model, {}), (*size, model.fuser.weights.device)
        return own.get(key) or own.setdefault(key, measure(model, size))

    return recall


def working_size(model: Any, size: Sequence[int]) -> list[int]:
    """An input's height and width, or those of one tile of it."""
    large = model.tiling.cuts(size)
    return [min(side, model.tiling.side) if large else side for side in size]


@_once
@torch.no_grad()
def count_flops(model: Any, size: Sequence[int]) -> Costs:
    """The multiply-adds of convolutions and products."""
    backbone, device = model.backbone, model.fuser.weights.device
    image = torch.empty(1, 3, *size, device="meta")
    maps, each = backbone.extractor.prepare(image), dict[str | int, float]()
    for stage in backbone.extractor.stages():
        maps[stage.name], each[stage.name] = _counted(_on_shapes, stage.module, maps[stage.source])
    for branch, levels in enumerate(backbone.levels):
        decoder, own = model.decoders[branch], [maps.get(x.name, image) for x in levels]
        if isinstance(decoder.decode_head, QDDetailHead) and not decoder.with_neck:
            with torch.enable_grad():  # for its plain form
                each[branch] = _counted(_on_shapes, decoder.decode_head, own)[1]
        else:  # a stock head may need values
            own = [torch.zeros(x.shape, device=device) for x in own]
            each[branch] = _counted(decode, decoder, own, size)[1]
    return Costs(model, each)


def _on_shapes(module: nn.Module, x: Any) -> Tensor:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    shapes = {name: torch.empty_like(own, device="meta") for name, own in tensors}
    return torch.func.functional_call(module, shapes, (x,))


def _counted(work: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, int]:
    with FlopCounterMode(display=False) as counter:
        result = work(*arguments)
    return result, counter.get_total_flops() // 2


@_once
@torch.no_grad()
def measure_seconds(model: Any, size: Sequence[int]) -> Costs:
    backbone, extractor = model.backbone, model.backbone.extractor
    image = torch.rand(1, 3, *size, device=model.fuser.weights.device)
    maps, each = extractor.prepare(image), dict[str | int, float]()
    dtype = backbone.dtype_on(image.device)
    for stage in extractor.stages():
        work = partial(extractor.folded(stage, dtype), maps[stage.source].to(dtype))
        maps[stage.name], each[stage.name] = _timed(work)

    def segment(branch: int) -> Tensor:
        own = [maps.get(x.name, image).float() for x in backbone.levels[branch]]
        return decode(model.decoders[branch], own, size, dtype).softmax(dim=1)

    each.update((i, _timed(partial(segment, i))[1]) for i in range(len(backbone.levels)))
    return Costs(model, each)


def _timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """Short work is repeated, and its fastest call is taken."""
    times: list[float] = []
    while sum(times) < _ENOUGH_SECONDS and len(times) < 5:
        start = time.perf_counter()
        result = work()
        if result.is_cuda:
            torch.cuda.synchronize(result.device)
        times.append(time.perf_counter() - start)
    return result, min(times)


def cost_subsets(
    model: Any, subsets: Sequence[Mapping[str, Any]], size: Sequence[int]
) -> dict[str, Any]:
    """The contents of ``subsets.json``, for an input of this height and width."""
    size, device = working_size(model, size), model.fuser.weights.device
    flops, seconds, rows = count_flops(model, size), measure_seconds(model, size), []
    for subset in subsets:
        own = [model.fuser.names.index(name) for name in subset["outputs"]]
        row = {key: value for key, value in subset.items() if key != "calibration"}
        rows.append({**row, "flops": int(flops(own)), "milliseconds": 1000 * seconds(own)})
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return {"format": FORMAT, "size": size[::-1], "device": where, "subsets": rows}


def seconds_needed(
    model: Any, size: Sequence[int], parts: Parts[Any], settings: SolverSettings, processes: int
) -> float:
    """From the time of one image, and of the product that a step of training mostly is."""
    shrink, everyone = (
        min(1, math.sqrt(_TIMED_PIXELS / math.prod(size))),
        range(len(model.decoders)),
    )
    seen = [math.ceil(side * shrink) for side in size]
    seconds = measure_seconds(model, seen)
    whole = seconds(everyone) * math.prod(size) / math.prod(seen)
    backbones = whole * (1 - sum(seconds.each[i] for i in everyone) / seconds(everyone))
    learnt = len(parts.fit) * (1 + settings.flip) + len(parts.held_out)
    passes = (learnt * backbones + len(parts.report) * whole) / processes + 2 * whole

    device = model.fuser.weights.device
    columns = sum(level.channels for own in model.backbone.levels for level in own)
    batch = torch.ones(BATCH, columns, device=device, dtype=model.backbone.dtype_on(device))
    for _ in range(3):
        start = time.perf_counter()
        (batch @ batch[:128].T).sum().item()
        step = 3 * (time.perf_counter() - start) + 0.005 * len(everyone)
    return 1.2 * passes + step * settings.steps * (1 + settings.refit / 2 + 0.7 * len(parts.folds))
