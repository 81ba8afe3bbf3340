"""Every branch's features, from one pass over the images."""

import copy
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from qd4v_core.devices import default_workers, send
from qd4v_core.models.costs import timed
from qd4v_core.models.features import DEEPEST, FeatureExtractor, Level, Maps
from qd4v_core.models.grid_pooling import average_on_grid
from qd4v_core.progress import progress
from qd4v_core.shrinking import Shrinking
from qd4v_tools.readout.data.dataset import ImageRef, Rows
from qd4v_tools.readout.data.views import View, Viewed


class Part(NamedTuple):
    """Each member's last map (stage 3) or the one before (2), averaged over a grid of this side.

    Its features are (members, n, d), or (1, n, d) if all share the map. Narrower members' are
    padded with zeros.
    """

    stage: int
    grid: int

    def levels(self, backbone: FeatureExtractor) -> list[Level]:
        found = [member.levels[self.stage - 4 :][0] for member in backbone.feature_info]
        return found[:1] if self.stage < 3 and len(set(found)) == 1 else found

    def names(self, backbone: FeatureExtractor) -> list[str]:
        """Of the stages that it is read from."""
        if self == POOLED:
            return [member.last for member in backbone.feature_info]
        return [level.name for level in self.levels(backbone)]

    def copies(self, backbone: FeatureExtractor) -> int:
        return len(self.levels(backbone))

    def widths(self, backbone: FeatureExtractor) -> list[int]:
        if self == POOLED:
            return [member.width for member in backbone.feature_info]
        return [level.channels * self.grid**2 for level in self.levels(backbone)]

    def width(self, backbone: FeatureExtractor) -> int:
        return max(self.widths(backbone))


POOLED = Part(3, 1)
Features = Mapping[Part, Tensor]


class Pooling(NamedTuple):
    """What a head reads: the `last` stage, or `both` that and the one before, on a grid."""

    stages: str
    grid: int

    @property
    def parts(self) -> list[Part]:
        return [Part(stage, self.grid) for stage in ((2, 3) if self.stages == "both" else (3,))]

    def blocks(self, features: Features, rows: Rows | None = None) -> Tensor:
        """(branches, rows, d). Left out, `rows` are all."""
        parts = [features[part] for part in self.parts]
        if rows is not None:
            parts = [values[:, np.array(rows, int)] for values in parts]
        return torch.cat([x.expand(len(parts[-1]), -1, -1) for x in parts], dim=2)

    def __str__(self) -> str:
        stages = "the last stage" if self.stages == "last" else "the last two stages"
        grid = "pooled" if self.grid == 1 else f"on a {self.grid}x{self.grid} grid"
        return f"{stages}, {grid}"


@torch.no_grad()
def extract(
    backbone: FeatureExtractor,
    images: Sequence[ImageRef],
    view: View,
    parts: Sequence[Part],
    device: torch.device,
    batch_size: int = 32,
    dtype: torch.dtype = torch.float32,
    members: Container[int] | None = None,
) -> dict[Part, Tensor]:
    """The convolutions work in `dtype`. The features are float32, and on the CPU."""
    network = copy.deepcopy(backbone).eval().to(device)
    found = {x: torch.zeros(x.copies(network), len(images), x.width(network)) for x in parts}
    size = max(1, batch_size // view.count)
    workers = min(default_workers(device), len(images) // 64)
    loader = DataLoader(Viewed(images, view), size, num_workers=workers)
    batches = Shrinking()
    done = 0

    def work(views: Tensor) -> dict[Part, Tensor]:
        return features_of(network, send(views, device), parts, dtype, members)

    for batch in progress(loader, "Extracting features"):
        for features in batches.map(work, batch):
            count = features[parts[0]].shape[1]
            for part, values in features.items():
                found[part][:, done : done + count] = values
            done += count
    return found


def features_of(
    network: FeatureExtractor,
    views: Tensor,
    parts: Sequence[Part],
    dtype: torch.dtype,
    members: Container[int] | None = None,
) -> dict[Part, Tensor]:
    """Of RGB from 0 to 255, (images, views, 3, H, W). An image's are the mean over its views.

    With `members`, the others' are zero.
    """
    names = {part: part.names(network) for part in parts}
    wanted = {
        name
        for own in names.values()
        for member, name in enumerate(own)
        if members is None or member in members or len(own) == 1
    }
    maps = _run(network, views.flatten(0, 1), wanted, dtype)
    found = {}
    for part in parts:
        each = []
        for member, name in enumerate(names[part]):
            if name not in wanted:
                each.append(torch.zeros(len(views), part.width(network), device=views.device))
                continue
            x = maps[name]
            x = network.pool(member, x) if part == POOLED else average_on_grid(x, part.grid)
            mean = x.reshape(views.shape[0], views.shape[1], -1).mean(dim=1)
            each.append(F.pad(mean, (0, part.width(network) - int(mean.shape[1]))))
        found[part] = torch.stack(each)
    return found


@torch.no_grad()
def seconds_alone(backbone: FeatureExtractor, view: View, dtype: torch.dtype) -> list[float]:
    """What each member takes for one image, on the device that it is on."""
    device = next(backbone.parameters()).device
    inputs = backbone.eval().prepare(torch.rand(view.count, 3, view.size, view.size, device=device))
    seconds = []
    for member in backbone.feature_info:
        work = partial(backbone.compute, inputs, [member.last], dtype)
        timed(work, device)  # the first call prepares kernels
        seconds.append(timed(work, device)[1])
    return seconds


def _run(network: FeatureExtractor, pixels: Tensor, wanted: set[str], dtype: torch.dtype) -> Maps:
    """A CPU takes a few images at a time up to the last stages, so the early maps fit its cache.
    A trace and fine-tuning take all at once, in float32.
    """
    if torch.jit.is_tracing() or torch.is_grad_enabled():
        return network.compute(network.prepare(pixels / 255), wanted)
    last = [stage for stage in network.stages_for(wanted) if stage.depth == DEEPEST]
    early = network.inputs_of(last) | (wanted - {stage.name for stage in last})
    lots = pixels.split(8 if pixels.is_cpu else len(pixels))
    found = [network.compute(network.prepare(few / 255), early, dtype) for few in lots]
    return network.compute({x: torch.cat([own[x] for own in found]) for x in early}, wanted, dtype)
