"""Chooses images that together stand for all the others, most of all where a model is unsure.

Every region of every unlabelled image wants a labelled region that looks like it, as much as the
members disagree there. Each choice is the image that meets most of what is still wanted, so a
second frame of one scene has little left to offer. This is greedy facility location.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.devices import choose_dtype
from qd4v_core.models.features import Compute, FeatureExtractor, Maps

GRID = 8
_MOST_WANTING = 12_000  # regions
_PLAIN_SIZE = (224, 224)  # two of DINOv2's patches on each side of a region


class Look(NamedTuple):
    """What a model makes of an image: its regions' features (n, D), and its doubt (n,) in each."""

    regions: Tensor
    doubt: Tensor


class Choice(NamedTuple):
    """`gain` is the fraction that it meets of all that was wanted at first. `novelty` is its mean
    cosine distance from what was labelled or chosen before it.
    """

    image: int
    gain: float
    novelty: float
    stands_for: int  # other images, which it would serve better than any other choice


def choose(unlabelled: Sequence[Look], labelled: Sequence[Look], count: int) -> list[Choice]:
    centre = torch.stack([x.regions.float().mean(dim=0) for x in (*unlabelled, *labelled)]).mean(0)

    def directions(look: Look) -> Tensor:
        return F.normalize(look.regions.float() - centre, dim=1)

    generator, most = torch.Generator().manual_seed(0), max(1, _MOST_WANTING // len(unlabelled))
    kept = [torch.randperm(len(x.doubt), generator=generator)[:most] for x in unlabelled]
    pairs = list(zip(unlabelled, kept, strict=True))
    wanting = torch.cat([directions(look)[rows] for look, rows in pairs])
    owners = torch.arange(len(kept)).repeat_interleave(torch.tensor(list(map(len, kept))))
    doubt = torch.cat([look.doubt[rows] for look, rows in pairs])
    # The mean is added since members that have never seen a thing may well agree about it.
    weights = (doubt + doubt.mean() + 1e-6) / owners.bincount()[owners]

    def likeness(look: Look) -> Tensor:
        return (wanting @ directions(look).T).amax(dim=1)

    met = torch.zeros(len(wanting))
    for look in labelled:
        met = torch.maximum(met, likeness(look))
    offers = torch.stack([likeness(look).half() for look in unlabelled])
    wanted, choices, served = float(weights @ (1 - met).clamp(min=0)), [], []
    free, at_first = torch.ones(len(offers), dtype=torch.bool), met
    for _ in range(min(count, len(offers))):
        gains = torch.cat([(lot - met).clamp(min=0) @ weights for lot in offers.split(1024)])
        best = int(gains.masked_fill(~free, -1).argmax())
        novelty = float(1 - met[owners == best].mean())
        choices.append(Choice(best, float(gains[best]) / max(wanted, 1e-12), max(0, novelty), 0))
        added = (offers[best] - at_first).clamp(min=0) * weights
        served.append(torch.zeros(len(offers)).index_add_(0, owners, added))
        met, free[best] = torch.maximum(met, offers[best].float()), False
    gained, by = torch.stack(served).max(dim=0)
    others = by[free & (gained > 0)].bincount(minlength=len(choices)).tolist()
    return [x._replace(stands_for=own) for x, own in zip(choices, others, strict=True)]


def disagreement(probabilities: Tensor) -> Tensor:
    """Of (members, classes, ...), from 0 to 1: the members' mean distance from their mean, and how
    near the runner-up class is, which is all that a single member can say.
    """
    mean = probabilities.mean(dim=0)
    first, second = mean.topk(2, dim=0).values
    apart = (probabilities - mean).abs().sum(dim=1).mean(dim=0) / 2
    return (apart + second / first.clamp(min=1e-12)) / 2


class Regions:
    """Stands in for `compute` on one image, and keeps its regions' features from each pass."""

    def __init__(self, compute: Compute) -> None:
        self.compute = compute
        self.seen: list[Tensor] = []

    def __call__(
        self,
        extractor: FeatureExtractor,
        inputs: Mapping[str, Tensor],
        wanted: Collection[str],
        dtype: torch.dtype,
    ) -> Maps:
        name = extractor.feature_info[-1].levels[-1].name
        maps = self.compute(extractor, inputs, {*wanted, name}, dtype)
        pooled = F.adaptive_avg_pool2d(maps[name].cpu(), GRID)
        self.seen.append(pooled[0].flatten(1).T.bfloat16())
        return maps

    def with_doubt(self, doubt: Tensor) -> Look:
        """`doubt` has each region's. An image that went through in tiles gets only their mean."""
        if len(self.seen) > 1:
            return Look(torch.cat(self.seen)[:: len(self.seen)], doubt.mean().expand(GRID**2))
        return Look(self.seen[0], doubt)


@torch.no_grad()
def look_without_heads(
    extractor: FeatureExtractor, device: torch.device, image: Image.Image
) -> Look:
    """Nothing has been learnt yet, so every region is as doubtful as any other."""
    pixels = torch.from_numpy(np.array(image.resize(_PLAIN_SIZE, Image.Resampling.BILINEAR)))
    inputs = extractor.prepare(pixels.to(device).movedim(2, 0)[None] / 255)
    regions = Regions(FeatureExtractor.compute)
    regions(extractor, inputs, (), choose_dtype("auto", device))
    return regions.with_doubt(torch.ones(GRID**2))
