"""How invariant features are. N members, K transforms, B images, D features."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F


def phenotypes(features: Tensor, *, centred: bool) -> Tensor:
    """(N, 1 + K, B, D), clean view first, to (N, K): the mean cosine of clean and transformed.

    A member can raise its raw cosine just by adding a constant to its features. The centred
    cosine removes each view's mean over the images first, and cannot be gamed that way.
    """
    if centred:
        features = features - features.mean(dim=2, keepdim=True)
    return F.cosine_similarity(features[:, :1], features[:, 1:], dim=-1).mean(dim=-1)


def dense_agreement(clean: Tensor, transformed: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Two views' maps (B, D, h, w) to (B,): the mean cosine of matching locations.

    `move` does to a map what the transform did to the image's geometry. Locations that it leaves
    empty do not count. Each map's mean is removed, so a map that is flat gains nothing.
    """
    inside = move(torch.ones_like(clean[:, :1])) > 0.5
    count = inside.sum(dim=(1, 2, 3), keepdim=True).clamp(min=1)
    a, b = (
        x - (x * inside).sum(dim=(2, 3), keepdim=True) / count for x in (move(clean), transformed)
    )
    return (F.cosine_similarity(a, b, dim=1) * inside[:, 0]).sum(dim=(1, 2)) / count.flatten()
