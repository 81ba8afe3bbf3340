"""Frozen maps in a byte for each value, so that four times as many views can be kept."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from qd4v_core.models.features import Maps
from qd4v_core.parallel.processes import Processes

STEPS = 16  # in a standard deviation, so values beyond 8 of them are cut off


class Quantiser(nn.Module):
    """Standardises each channel of the named maps, and rounds it. It does so in training and in
    prediction alike, so heads meet the same kind of values in both.
    """

    measured: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: Mapping[str, int]) -> None:
        super().__init__()
        self.channels = dict(sorted(channels.items()))
        self.register_buffer("measured", torch.tensor(False))
        self.register_buffer("mean", torch.zeros(sum(channels.values())))
        self.register_buffer("deviation", torch.ones(sum(channels.values())))

    def statistics(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each map's own part of `mean` and `deviation`, as views."""
        own = (x.split(list(self.channels.values())) for x in (self.mean, self.deviation))
        return dict(zip(self.channels, zip(*own, strict=True), strict=True))

    def measure(self, samples: Iterable[Maps]) -> None:
        """In every process at once. All take the first one's statistics."""
        each = [
            torch.cat([_moments(maps[name]) for name in self.channels], dim=1) for maps in samples
        ]
        moments = torch.stack(each).mean(dim=0)
        Processes.current(moments.device).broadcast([moments])
        self.mean.copy_(moments[0])
        self.deviation.copy_((moments[1] - moments[0] ** 2).clamp(min=0).sqrt())
        for _, deviation in self.statistics().values():
            # A channel that these images hardly excite would otherwise be mostly cut off.
            deviation.clamp_(min=max(1e-6, 0.5 * float(deviation.median())))
        self.measured.fill_(True)

    def copy_from(self, other: Quantiser) -> None:
        """Which has these maps, and perhaps more."""
        for name, own in self.statistics().items():
            for mine, theirs in zip(own, other.statistics()[name], strict=True):
                mine.copy_(theirs)
        self.measured.copy_(other.measured)

    def forward(self, maps: Maps) -> Maps:
        found = {}
        for name, (mean, deviation) in self.statistics().items():
            if name not in maps:
                continue
            scale = (STEPS / deviation).view(-1, 1, 1)
            scaled = torch.addcmul(-mean.view(-1, 1, 1) * scale, maps[name], scale)
            found[name] = rounded = scaled.round_().clamp_(-127, 127)
            if not torch.jit.is_tracing():
                found[name] = rounded.to(torch.int8).contiguous(memory_format=torch.channels_last)
        return found


def _moments(maps: Tensor) -> Tensor:
    return torch.stack([x.mean(dim=(0, 2, 3), dtype=torch.float64) for x in (maps, maps**2)])
