"""The terms of the loss. N members, K transforms, B images, D features."""

import torch
from torch import Tensor
from torch.nn import functional as F


def pairwise_diversity(phenotype: Tensor) -> Tensor:
    """The published term, from (N, K): the sum over pairs of exp(-mean |p_i - p_j|)."""
    distance = (phenotype[:, None] - phenotype[None]).abs().mean(dim=-1)
    return torch.exp(-distance).triu(diagonal=1).sum()


def prediction_divergence(logits: Tensor, temperature: float) -> Tensor:
    """(N, B, classes) to the members' symmetrised KL, averaged over pairs and images.

    Half the mean of (p_i - p_j)(log p_i - log p_j) over pairs is a covariance over the members.
    """
    logs = F.log_softmax(logits / temperature, dim=-1)
    covariance = (logs.exp() * (logs - logs.mean(dim=0))).sum(dim=0) / max(1, len(logits) - 1)
    return covariance.sum(dim=-1).mean()


def contrastive_logits(
    queries: Tensor, keys: Tensor, queue: Tensor, own: Tensor, temperature: float
) -> Tensor:
    """InfoNCE's logits (N, B, 1 + Q), the positive first.

    `queries` and unit `keys` are (N, B, D), and `queue` is (N, Q, D). `own` (B, Q) marks queued
    keys of the query's own image, which are no negatives.
    """
    queries = F.normalize(queries, dim=-1) / temperature
    negatives = (queries @ queue.mT).masked_fill(own, -1e4)
    return torch.cat([(queries * keys).sum(dim=-1, keepdim=True), negatives], dim=-1)


def logit_distillation(members: Tensor, baseline: Tensor, temperature: float) -> Tensor:
    """(N, B, classes) and (B, classes) to (N,): T^2 KL(baseline || member), averaged over B."""
    teacher = F.log_softmax(baseline / temperature, dim=-1)
    student = F.log_softmax(members / temperature, dim=-1)
    return temperature**2 * (teacher.exp() * (teacher - student)).sum(dim=-1).mean(dim=-1)


def feature_distillation(members: Tensor, baseline: Tensor) -> Tensor:
    """(N, B, ...) and (B, ...) to (N,): squared error over the baseline's mean square.

    The ratio is taken for each image, so that it does not matter how a batch is divided.
    """
    energy = baseline.square().flatten(1).mean(dim=1).clamp(min=1e-12)
    return ((members - baseline).square().flatten(2).mean(dim=2) / energy).mean(dim=1)
