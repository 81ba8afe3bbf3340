"""Theorem 1 of Chavhan, Gouk, Li and Hospedales (2023)."""

from math import log, sqrt


def error_bound(
    ramp_loss: float,
    *,
    samples: int,
    members: int,
    train_fraction: float,
    feature_norm: float,
    head_norm: float,
    head_l2: float,
    fusion_l2: float,
    delta: float = 0.025,
) -> float:
    """A stacked classifier's error is at most this, with probability ``1 - 2 * delta``.

    It holds for two classes, samples drawn independently from one distribution, and linear heads
    and a linear fusion that minimise the hinge loss with L2 penalties. `StackedClassifier`
    minimises other losses, so the bound says how the error scales and is no guarantee for it.

    Args:
        ramp_loss: The mean ramp loss on the training samples.
        samples: All of them.
        train_fraction: The part that fits the heads. The rest fits the fusion.
        members: How many heads are fused.
        feature_norm: No member's features are longer than this.
        head_norm: The largest norm of a head fitted on that part.
        head_l2, fusion_l2: The weights of the two penalties.
    """
    conditions = {
        "ramp_loss must be from 0 to 1": 0 <= ramp_loss <= 1,
        "samples and members must be 1 or more": min(samples, members) >= 1,
        "train_fraction must be between 0 and 1": 0 < train_fraction < 1,
        "the norms must not be negative": min(feature_norm, head_norm) >= 0,
        "the penalties must be above zero": min(head_l2, fusion_l2) > 0,
        "delta must be between 0 and 0.5": 0 < delta < 0.5,
    }
    if broken := [text for text, holds in conditions.items() if not holds]:
        raise ValueError("; ".join(broken))
    m, x = samples, feature_norm
    one, every = log(4 / delta), log(4 * members / delta)
    fusion = head_norm / (fusion_l2 * sqrt(1 - train_fraction))
    return (
        ramp_loss
        + 12 * x**3 * fusion * sqrt(one * every) / (head_l2 * m**1.5)
        + 2 * x**2 * sqrt(2 * every) / (head_l2 * m)
        + 2 * x**2 * fusion * sqrt(2 * one) / m
        + 3 * sqrt(log(1 / delta) / (2 * m))
    )
