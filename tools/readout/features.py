"""Every output's features, from one pass over the pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from qd4v_pretrain.core.devices import default_workers
from qd4v_pretrain.core.progress import progress
from qd4v_pretrain.models.accel.folding import folded_copy
from qd4v_pretrain.models.accel.packing import pack_convolutions
from qd4v_pretrain.models.ensemble import Ensemble
from qd4v_tools.readout.data.dataset import Picture
from qd4v_tools.readout.data.views import View, Viewed


class Part(NamedTuple):
    """A stage's map (2 or 3, from 0), averaged over each cell of a grid of this side.

    Its features are (outputs, n, d), or (1, n, d) if the stage is the trunk's.
    """

    stage: int
    grid: int

    def copies(self, ensemble: Ensemble) -> int:
        return 1 if self.stage < len(ensemble.trunk.stages) else len(ensemble.outputs)

    def width(self, ensemble: Ensemble) -> int:
        return ensemble.width if self == POOLED else ensemble.channels[self.stage] * self.grid**2


POOLED = Part(3, 1)
Features = Mapping[Part, Tensor]


class Pooling(NamedTuple):
    """What a head reads: the `last` stage, or `both` that and the one before, on a grid."""

    stages: str
    grid: int

    @property
    def parts(self) -> list[Part]:
        return [Part(stage, self.grid) for stage in ((2, 3) if self.stages == "both" else (3,))]

    def blocks(self, features: Features, rows: object = slice(None)) -> Tensor:
        """(outputs, rows, d)."""
        parts = [features[part][:, rows] for part in self.parts]  # type: ignore[index]
        return torch.cat([x.expand(len(parts[-1]), -1, -1) for x in parts], dim=2)

    def __str__(self) -> str:
        stages = "the last stage" if self.stages == "last" else "the last two stages"
        return f"{stages}, " + (
            "pooled" if self.grid == 1 else f"on a {self.grid}x{self.grid} grid"
        )


@torch.no_grad()
def extract(
    ensemble: Ensemble,
    pictures: Sequence[Picture],
    view: View,
    parts: Sequence[Part],
    device: torch.device,
    batch_size: int = 32,
    dtype: torch.dtype = torch.float32,
) -> dict[Part, Tensor]:
    """The convolutions work in `dtype`. The features are float32, and on the CPU."""
    network = folded_copy(ensemble, dtype).to(device)
    pack_convolutions(network)
    for branch, original in zip(network.outputs, ensemble.outputs, strict=True):
        branch.pool = folded_copy(original.pool).to(device)
    found = {x: torch.empty(x.copies(ensemble), len(pictures), x.width(ensemble)) for x in parts}
    size = max(1, batch_size // view.count)
    workers = min(default_workers(device), len(pictures) // 64)
    loader = DataLoader(Viewed(pictures, view), size, num_workers=workers)
    for index, batch in enumerate(progress(loader, "Extracting features")):
        shared = _run_trunk(network, batch.flatten(0, 1).to(device), dtype)
        for output, branch in enumerate(network.outputs):
            maps = {len(network.trunk.stages) - 1: shared}
            for number, stage in enumerate(branch.stages, len(network.trunk.stages)):
                maps[number] = stage(maps[number - 1])
            for part, values in found.items():
                if output < len(values):
                    x = maps[part.stage].float()
                    x = branch.pool(x) if part == POOLED else F.adaptive_avg_pool2d(x, part.grid)
                    mean = x.flatten(1).unflatten(0, batch.shape[:2]).mean(dim=1)
                    values[output, index * size : (index + 1) * size] = mean
    return found


def _run_trunk(network: Ensemble, pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """To its last map. A CPU takes a few pictures at a time, so the early maps fit its cache."""
    found = []
    for few in pixels.split(8 if pixels.is_cpu else len(pixels)):
        inputs = network.normalise(few / 255).to(dtype=dtype, memory_format=torch.channels_last)
        found.append(network.trunk(inputs)[-1])
    return torch.cat(found)
