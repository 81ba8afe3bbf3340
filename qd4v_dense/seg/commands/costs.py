"""What each subset of a segmenter's branches costs: multiply-adds by fvcore, and latency."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_dense.flops import count_flops
from qd4v_dense.probe.tiles import is_large, tile_side

FORMAT = 1


class _FirstBranch(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model.fused(inputs, [0])


@torch.no_grad()
def cost_subsets(
    model: Any, subsets: Sequence[Mapping[str, Any]], size: Sequence[int]
) -> dict[str, Any]:
    """The contents of ``subsets.json``, for an input of this height and width, or one tile of it.

    Every branch costs the same. So one is timed, and all, and the other sizes lie evenly between.
    """
    if is_large(size, size, model.num_classes):
        size = [min(side, tile_side(model.num_classes)) for side in size]
    height, width = size
    inputs = torch.rand(1, 3, height, width, device=model.fuser.weights.device)
    trunk, each = _count(model, inputs)
    most = len(model.fuser.used)
    first = _milliseconds(model, inputs, 1)
    further = (_milliseconds(model, inputs, most) - first) / (most - 1) if most > 1 else 0
    rows = [
        {
            **subset,
            "flops": trunk + each * len(subset["outputs"]),
            "milliseconds": first + further * (len(subset["outputs"]) - 1),
        }
        for subset in subsets
    ]
    device = torch.cuda.get_device_name(inputs.device) if inputs.is_cuda else "the CPU"
    return {"format": FORMAT, "size": [width, height], "device": device, "subsets": rows}


def _count(model: Any, inputs: Tensor) -> tuple[int, int]:
    """The trunk's, and one branch's with its decoder."""
    counts = count_flops(first := _FirstBranch(model), inputs)
    trunk = int(model.backbone.extractor.of_trunk(counts, first))
    return trunk, int(counts[""]) - trunk


def _milliseconds(model: Any, inputs: Tensor, count: int) -> float:
    times = []
    for _ in range(11 if inputs.is_cuda else 3):
        start = time.perf_counter()
        model.fused(inputs, range(count)).max(dim=1).indices.cpu()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
