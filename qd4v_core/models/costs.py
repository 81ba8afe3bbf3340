"""Counts the multiply-adds of any network's convolutions and products, and times work."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from qd4v_core.models.features import FeatureExtractor, Maps

T = TypeVar("T")


def counted(work: Callable[..., T], *arguments: object) -> tuple[T, int]:
    """What `work` gives, and its multiply-adds."""
    with FlopCounterMode(display=False) as counter:
        result = work(*arguments)
    return result, counter.get_total_flops() // 2


def on_shapes(module: nn.Module, inputs: Tensor | Sequence[Tensor]) -> Tensor:
    """Runs it on the meta device, which takes no time, and where torch counts attention too."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    shapes = {name: torch.empty_like(own, device="meta") for name, own in tensors}
    return torch.func.functional_call(module, shapes, (inputs,))


@torch.no_grad()
def count_stages(
    extractor: FeatureExtractor, wanted: Collection[str], size: Sequence[int]
) -> tuple[Maps, dict[str, int]]:
    """For an image of this height and width: the map, with no values, and the multiply-adds of
    each stage on the way to the `wanted` ones.
    """
    maps = extractor.prepare(torch.empty(1, 3, *size, device="meta"))
    each = {}
    for stage in extractor.stages_for(wanted):
        maps[stage.name], each[stage.name] = counted(on_shapes, stage.module, maps[stage.source])
    return maps, each


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """What `work` gives, and its seconds until the device has finished it."""
    start = time.perf_counter()
    result = work()
    torch.zeros(1, device=device).item()  # waits for a GPU
    return result, time.perf_counter() - start
