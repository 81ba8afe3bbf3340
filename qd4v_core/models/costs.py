"""Counts the multiply-adds of any network's convolutions and products, and times work."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from qd4v_core.models.features import FeatureExtractor, Maps
from qd4v_core.models.shapes import on_shapes

T = TypeVar("T")


def counted(work: Callable[..., T], *arguments: object) -> tuple[T, int]:
    """What `work` gives, and its multiply-adds."""
    with FlopCounterMode(display=False) as counter:
        result = work(*arguments)
    return result, counter.get_total_flops() // 2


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
