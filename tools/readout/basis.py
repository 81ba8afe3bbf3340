"""The one decomposition behind a sweep, and what a sweep gives."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDING = 1e-13  # an eigenvalue below this fraction of the largest is rounding error


class Head(NamedTuple):
    """``features @ weight.T + bias``, with `weight` (..., K, d) and `bias` (..., K)."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        products = features.to(self.weight.dtype) @ self.weight.transpose(-1, -2)
        return products + self.bias.unsqueeze(-2)


class Choice(NamedTuple):
    """A sweep's best penalty, with its held-out score and predictions, its head and its basis."""

    penalty: float
    score: float
    predictions: Tensor
    head: Head
    basis: Basis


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
        real = values > _ROUNDING * values[..., -1:].clamp(min=0)
        self.spectrum = values * real
        if wide:
            # The axes are centred.T @ self._mix. Few heads are lifted, so they are never formed.
            self._rows: Tensor | None = centred
            self.coordinates, self._mix = _from_gram(self.spectrum, vectors)
        else:
            self._rows = None
            self._mix = vectors * real[..., None, :]
            self.coordinates = centred @ self._mix

    @property
    def scale(self) -> float:
        """The mean squared length of a centred row, to which the default penalties are relative."""
        return self.spectrum.sum().item() / self.coordinates.shape[-2] or 1.0

    def extended(self, features: Tensor) -> Basis:
        """For `features` (n, d) whose first rows are ours. Only what the others add is decomposed,
        so the axes are still at right angles, but the coordinates are only nearly uncorrelated.
        """
        new = features[len(self.coordinates) :]
        if not len(new):
            return self
        if self._rows is None or len(features) >= features.shape[1]:
            return Basis(features)
        inside = self.project(new)
        outside = new - self.mean - inside @ self._mix.T @ self._rows
        values, vectors = torch.linalg.eigh(outside @ outside.T)
        values *= values > _ROUNDING * max(self.spectrum.max(), values[-1])
        coordinates, mix = _from_gram(values, vectors)
        more = copy.copy(self)
        more._rows = torch.cat([self._rows, outside])
        more._mix = torch.block_diag(self._mix, mix)
        more.coordinates = torch.block_diag(self.coordinates, coordinates)
        more.coordinates[-len(new) :, : inside.shape[1]] = inside
        more.spectrum = more.coordinates.square().sum(dim=0)
        return more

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


def _from_gram(values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    lengths = values.sqrt()[..., None, :]
    return vectors * lengths, vectors * torch.where(lengths > 0, 1 / lengths, 0)
