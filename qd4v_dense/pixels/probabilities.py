"""Turns a segmenter's fused logits into probabilities that mean what they say.

The logits choose each pixel's class, and are shaped for mIoU: the loss and the class balance both
favour rare classes. So the probabilities are ``softmax(scales * logits + biases)``, with a scale
and a bias for each class that are fitted on held-out pixels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qd4v_core.fitting.lbfgs import minimise

_LEAST_LOGIT = -14.0  # least-squares fusion can give a class a probability of 0
_PRIOR = 0.02  # the pull towards one scale for all classes and no balance, with one held-out image
_ITERATIONS = 60


class Calibrator(NamedTuple):
    """A run's record holds it as a dict. With no scales, it changes nothing."""

    scales: Sequence[float] = ()
    biases: Sequence[float] = ()

    @classmethod
    def of(cls, fit: Mapping[str, Mapping[str, Sequence[float]]]) -> Calibrator:
        """From the record of a fit."""
        return cls(**fit.get("calibration", {}))

    def __call__(self, logits: Tensor) -> Tensor:
        """New logits (..., classes, H, W), whose softmax is calibrated."""
        if not self.scales:
            return logits.clone()
        scales, biases = (logits.new_tensor(own)[:, None, None] for own in self)
        return logits.clamp(min=_LEAST_LOGIT).mul_(scales).add_(biases)

    def classify(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Of (classes, H, W), each pixel's class as a byte, and every class's probability."""
        return logits.max(dim=0).indices.byte(), self(logits).softmax(dim=0)


def confidence_of(mask: Tensor, probabilities: Tensor) -> Tensor:
    """The probability of each pixel's class."""
    return probabilities.gather(0, mask[None].long())[0]


def fit_calibrator(logits: Tensor, counts: Tensor, offsets: Tensor, images: int) -> Calibrator:
    """By maximum likelihood. `logits` and `counts` are (locations, classes), from this many
    held-out `images`. `offsets` are the class balance that the logits include.

    The fewer images there are, the nearer each class stays to the scale that all share, and to
    the bias that only takes its balance back out.
    """
    logits = logits.float().cpu().clamp(min=_LEAST_LOGIT)
    counts = counts.float().cpu() / counts.sum().item()
    offsets = offsets.cpu()
    # A class's pixels, labelled or predicted, say how much the loss depends on its two numbers.
    fractions = (counts.sum(dim=0) + counts.sum(dim=1) @ logits.softmax(dim=1)) / 2
    steps = fractions.clamp(min=1e-6).rsqrt()

    def unpack(x: Tensor) -> tuple[Tensor, Tensor]:
        shared, (own_scales, own_biases) = x[0].exp(), x[1:].view(2, -1) * steps
        return shared * (own_scales / 2).exp(), own_biases - shared * offsets

    @torch.enable_grad()
    def evaluate(x: Tensor) -> tuple[float, Tensor]:
        x = x.detach().requires_grad_()
        scales, biases = unpack(x)
        likelihoods = (counts * (logits * scales + biases).log_softmax(dim=1)).sum(dim=1)
        loss = _PRIOR / images * x[1:].square().sum() - likelihoods.double().sum()
        loss = loss + 1e-4 * x[0].square()  # or a sample with no mistake would have no minimum
        return loss.item(), torch.autograd.grad(loss, x)[0]

    best = minimise(evaluate, torch.zeros(1 + 2 * len(offsets)), _ITERATIONS, 1e-7)
    return Calibrator(*([round(x, 5) for x in own.tolist()] for own in unpack(best)))
