"""The one decomposition behind a sweep, and what a sweep gives."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Head(NamedTuple):
    """``features @ weight.T + bias``, with `weight` (..., K, d) and `bias` (..., K)."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features.to(self.weight.dtype) @ self.weight.mT + self.bias[..., None, :]


class Choice(NamedTuple):
    """A sweep's best penalty, with its held-out score and predictions, and its head."""

    penalty: float
    score: float
    predictions: Tensor
    head: Head


class Basis:
    """Principal axes of centred features (..., n, d), in float64.

    Under an L2 penalty a head lies in their span, so it has at most min(n, d) coordinates. In
    them the features are uncorrelated: `coordinates` (..., n, r) has the squared column norms
    `spectrum` (..., r).
    """

    def __init__(self, features: Tensor) -> None:
        centred = features.to(torch.float64, copy=True)
        self.mean = centred.mean(dim=-2, keepdim=True)
        centred -= self.mean
        wide = centred.shape[-2] < centred.shape[-1]
        values, vectors = torch.linalg.eigh(centred @ centred.mT if wide else centred.mT @ centred)
        real = values > 1e-13 * values[..., -1:].clamp(min=0)  # the rest is rounding error
        self.spectrum = values * real
        if wide:
            lengths = self.spectrum.sqrt()[..., None, :]
            self.coordinates = vectors * lengths
            # The axes are centred.T @ self._mix. Few heads are lifted, so they are never formed.
            self._rows: Tensor | None = centred
            self._mix = vectors * torch.where(lengths > 0, 1 / lengths, 0)
        else:
            self._rows, self._mix = None, vectors * real[..., None, :]
            self.coordinates = centred @ self._mix

    @property
    def scale(self) -> float:
        """The mean squared length of a centred row, to which the default penalties are relative."""
        return self.spectrum.sum().item() / self.coordinates.shape[-2] or 1.0

    def project(self, features: Tensor) -> Tensor:
        return self._rotate(features.double() - self.mean)

    def lift(self, head: Head) -> Head:
        """From a head on coordinates to the same one on features."""
        weight = head.weight.double() @ self._mix.mT
        if self._rows is not None:
            weight = weight @ self._rows
        return Head(weight, head.bias - (weight * self.mean).sum(dim=-1))

    def lower(self, head: Head) -> Head:
        return Head(self._rotate(head.weight), head.bias + (head.weight * self.mean).sum(dim=-1))

    def _rotate(self, rows: Tensor) -> Tensor:
        return (rows if self._rows is None else rows @ self._rows.mT) @ self._mix
