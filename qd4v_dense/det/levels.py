"""Lays any member's maps out as the four levels that Detectron2 calls ``res2`` to ``res5``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.models.features import Level, Member

STRIDES = (4, 8, 16, 32)
NAMES = ("res2", "res3", "res4", "res5")
IMAGE = "the image"
_SHRINK = 1.25  # a map loses at most this factor of its resolution, so a ViT's 14 goes to 16


class Part(NamedTuple):
    """The extractor's map `source`, or the image's own patches, as a part of one level."""

    source: str
    channels: int
    stride: int
    resampled: bool = True

    @property
    def name(self) -> str:
        return f"{self.source} at {self.stride}" if self.resampled else self.source

    def made_from(self, source: Tensor, size: Sequence[int]) -> Tensor:
        """`size` is the height and width of the image, which 32 divides."""
        if self.source == IMAGE:
            return F.pixel_unshuffle(source, self.stride)
        wanted, tracing = [side // self.stride for side in size], torch.jit.is_tracing()
        if not self.resampled or (not tracing and wanted == list(source.shape[2:])):
            return source
        lot: Any = source.shape[2] // wanted[0]
        if tracing:  # where `lot` is a tensor, and depends on the size
            rows, columns = (_pooling(side, lot.clamp(min=1)) for side in source.shape[2:])
            source = rows @ source @ columns.transpose(0, 1)
        elif lot > 1:  # interpolation would skip locations
            source = F.avg_pool2d(source, lot, ceil_mode=True)
        return F.interpolate(source, wanted, mode="bilinear", align_corners=False)


def _pooling(length: Any, lot: Tensor) -> Tensor:
    """The matrix that averages each `lot` of locations along one axis."""
    inside = (
        torch.arange(length) // lot == torch.arange((length + lot - 1) // lot)[:, None]
    ).float()
    return inside / inside.sum(dim=1, keepdim=True)


def has_pyramid(member: Member) -> bool:
    """True of a convolutional network that sees the image as it is, and borrows nothing."""
    strides = {level.stride for level in member.levels}
    return member.pyramid and strides <= set(STRIDES) and not member.borrowed


def lay_out(member: Member) -> dict[str, tuple[Part, ...]]:
    """Each map goes to the level of about its stride, and a level's maps are concatenated.

    A level that is finer than any map is the image's own patches. Any other level that got none is
    the nearest finer map, resampled.
    """
    if has_pyramid(member):
        own = [Part(x.name, x.channels, int(x.stride), False) for x in member.levels[-len(NAMES) :]]
        return {name: (part,) for name, part in zip(NAMES[-len(own) :], own, strict=True)}
    maps, levels = (*member.borrowed, *member.levels), {}
    finer: Level | None = None
    for name, stride in zip(NAMES, STRIDES, strict=True):
        here = [x for x in maps if _stride_for(x) == stride]
        finer = here[-1] if here else finer
        fitting = here or [finer or Level(IMAGE, 3 * stride**2, stride)]
        levels[name] = tuple(Part(x.name, x.channels, stride) for x in fitting)
    return levels


def as_level(parts: Sequence[Part]) -> Level:
    return Level(" + ".join(x.name for x in parts), sum(x.channels for x in parts), parts[0].stride)


def _stride_for(level: Level) -> int:
    return max((x for x in STRIDES if x <= _SHRINK * level.stride), default=STRIDES[0])
