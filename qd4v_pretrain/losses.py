"""Phenotypes, and the terms of the loss. N members, K transforms, B pictures, D features."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F


def phenotypes(features: Tensor, *, centred: bool) -> Tensor:
    """(N, 1 + K, B, D), clean view first, to (N, K): the mean cosine of clean and transformed.

    A member can raise its raw cosine just by adding a constant to its features. The centred
    cosine removes each view's mean over the pictures first, and cannot be gamed that way.
    """
    if centred:
        features = features - features.mean(dim=2, keepdim=True)
    return F.cosine_similarity(features[:, :1], features[:, 1:], dim=-1).mean(dim=-1)


def pairwise_diversity(phenotype: Tensor) -> Tensor:
    """The published term, from (N, K): the sum over pairs of exp(-mean |p_i - p_j|)."""
    distance = (phenotype[:, None] - phenotype[None]).abs().mean(dim=-1)
    return torch.exp(-distance).triu(diagonal=1).sum()


def target_directions(num_members: int) -> Tensor:
    """(N, K) over crop, flip, jitter, grey and blur: +1 asks for invariance, -1 for sensitivity.

    Member 0 is sensitive to position and member 1 to colour. Each further member takes the
    pattern farthest from those taken, so the members spread over several axes, not one.
    """
    patterns = torch.tensor(list(itertools.product((1.0, -1.0), repeat=5)))
    taken = torch.tensor([[-1.0, -1, 1, 1, 1], [1, 1, -1, -1, 1]])
    while len(taken) < num_members:
        crowding = torch.exp(-torch.cdist(patterns, taken, p=1).double()).sum(dim=1)
        # Rounded, so that ties go to the first pattern on every machine.
        taken = torch.cat([taken, patterns[crowding.round(decimals=9).argmin()][None]])
    return taken[:num_members]


def phenotype_targets(baseline: Tensor, directions: Tensor, spread: float) -> Tensor:
    """(K,) and (N, K) to (N, K): `spread` below the baseline, or above by up to half its gap."""
    up = baseline + ((1 - baseline) / 2).clamp(max=spread)
    return torch.where(directions > 0, up, baseline - spread)


def logit_distillation(members: Tensor, baseline: Tensor, temperature: float) -> Tensor:
    """(N, B, classes) and (B, classes) to (N,): T^2 KL(baseline || member), averaged over B."""
    teacher = F.log_softmax(baseline / temperature, dim=-1)
    student = F.log_softmax(members / temperature, dim=-1)
    return temperature**2 * (teacher.exp() * (teacher - student)).sum(dim=-1).mean(dim=-1)


def map_distillation(members: Tensor, baseline: Tensor) -> Tensor:
    """(N, B, D, h, w) and (B, D, h, w) to (N,): squared error over the baseline's mean square."""
    error = (members - baseline).square().flatten(1).mean(dim=1)
    return error / baseline.square().mean().clamp(min=1e-12)
