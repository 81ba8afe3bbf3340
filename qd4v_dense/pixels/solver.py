"""Multinomial logistic regression on a sample of locations, by preconditioned L-BFGS.

With Z the standardised features (D, n) and T the label counts (classes, n) scaled to sum to 1,
the objective is ``-sum(T * log_softmax(weight @ Z + bias)) + l2 / 2 * |weight|^2``. Classes come
first throughout: with so few of them, the softmax runs twice as fast that way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qd4v_core.fitting.lbfgs import minimise
from qd4v_dense.pixels.columns import LevelColumns, as_one
from qd4v_dense.pixels.samples import FeatureSamples

_STATISTICS_ROWS = 16384
# Added to each channel's variance, as a fraction of its level's mean variance. Without it, a
# channel that almost never fires would be blown up to unit variance.
_VARIANCE_FLOOR = 0.1
# A trained head's curvature lies in its few unsure locations, so in some directions it is several
# times the estimate. A full first step would overshoot, and cost a pass.
_WARM_FIRST_STEP = 0.2


@dataclass(frozen=True)
class Solution:
    """A location's logits are ``weight @ ((features - mean) / std) + bias``."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    std: Tensor

    def raw(self) -> tuple[Tensor, Tensor]:
        """The same map on features as they are stored: (classes, D) and (classes, 1)."""
        weight = self.weight / self.std
        return weight, (self.bias - weight @ self.mean)[:, None]

    def shifted(self, before: Solution, after: Solution) -> Solution:
        """By as much as another head moved."""
        weight, bias = after.weight - before.weight, after.bias - before.bias
        return Solution(self.weight + weight, self.bias + bias, self.mean, self.std)


class Solver:
    """Solves for one head, which reads `columns` of the locations' features.

    The Hessian is near ``diag(curvature of each class) (x) covariance + l2``. L-BFGS works in the
    coordinates that make that the identity, where it needs tens of steps, not hundreds. The
    change of coordinates is applied to the weights, so the features are never copied.

    With `half`, the two products of a pass over a large sample are in bfloat16, as the features are
    stored. Their rounding differs from location to location, and so averages out.
    """

    def __init__(
        self, sample: FeatureSamples, columns: Sequence[LevelColumns], half: bool = False
    ) -> None:
        self.columns, self.half = columns, half
        self.widths = [level[0].stop - level[0].start for level in columns]
        self.rows_read = 0
        few = _few(sample)
        self.mean = torch.stack([x.sum(dim=0) for _, x in self._chunks(few)]).sum(dim=0) / len(few)
        covariance = self.mean.new_zeros(len(self.mean), len(self.mean))
        for _, x in self._chunks(few):
            x -= self.mean
            covariance.addmm_(x.T, x, alpha=1 / len(few))
        levels = covariance.diagonal().split(self.widths)
        self.std = torch.cat([v + _VARIANCE_FLOOR * v.mean() + 1e-8 for v in levels]).sqrt()
        correlation = covariance / self.std / self.std[:, None]
        spectrum, basis = torch.linalg.eigh(correlation.double())
        self.spectrum, self.basis = spectrum.float().clamp(min=0), basis.float()

    def solve(
        self,
        samples: Sequence[FeatureSamples],
        l2: float,
        start: Solution | None = None,
        iterations: int = 40,
        tolerance: float = 2e-4,
    ) -> Solution:
        """Stops after `iterations`, or when steps gain less than `tolerance`."""
        pixels = torch.stack([sample.counts.sum(dim=0) for sample in samples]).sum(dim=0)
        targets = [(sample.counts / pixels.sum()).T.contiguous() for sample in samples]
        if start is None and len(samples[0]) > 2 * _STATISTICS_ROWS:
            # Far from the answer, a small part of the sample points the way as well as all of it.
            start = self.solve([_few(samples[0])], max(l2, 3e-3), None, iterations, 10 * tolerance)
        first_step = 1.0 if start is None else _WARM_FIRST_STEP
        if start is None:
            zeros = pixels.new_zeros(len(pixels), len(self.mean))
            start = Solution(zeros, (pixels / pixels.sum() + 1e-8).log(), self.mean, self.std)

        curvature = self._curvature(_few(samples[0]), start).clamp(min=1e-5)
        weight_scale = (curvature[:, None] * self.spectrum + l2).rsqrt()
        bias_scale = curvature.rsqrt()

        def moved(step: Tensor) -> Solution:
            weight = start.weight + (weight_scale * step[:, :-1]) @ self.basis.T
            return Solution(weight, start.bias + bias_scale * step[:, -1], self.mean, self.std)

        def evaluate(step: Tensor) -> tuple[float, Tensor]:
            loss, d_weight, d_bias = self._objective(samples, targets, moved(step), l2)
            d_step = weight_scale * (d_weight @ self.basis)
            return loss.item(), torch.cat([d_step, (bias_scale * d_bias)[:, None]], dim=1)

        origin = pixels.new_zeros(len(pixels), len(self.mean) + 1)
        return moved(minimise(evaluate, origin, iterations, tolerance, first_step))

    def logits(self, sample: FeatureSamples, solution: Solution) -> Tensor:
        """(n, classes)."""
        weight, bias = solution.raw()
        return torch.cat([x @ weight.T for _, x in self._chunks(sample)]).add_(bias.T)

    def _curvature(self, sample: FeatureSamples, solution: Solution) -> Tensor:
        p, mass = self.logits(sample, solution).softmax(dim=1), sample.counts.sum(dim=1)
        return mass @ (p * (1 - p)) / mass.sum()

    def _objective(
        self,
        samples: Sequence[FeatureSamples],
        targets: Sequence[Tensor],
        solution: Solution,
        l2: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.rows_read += sum(len(sample) for sample in samples)
        large = sum(map(len, samples)) > 2 * _STATISTICS_ROWS
        dtype = torch.bfloat16 if self.half and large else torch.float32
        weight = (solution.weight / self.std).to(dtype)
        # From the rounded weight, so that its error meets only the centred features.
        bias = (solution.bias - weight.float() @ self.mean)[:, None]
        loss = (l2 / 2 * solution.weight.square().sum()).double()
        d_weight, d_bias = torch.zeros_like(solution.weight), torch.zeros_like(solution.bias)
        for sample, target in zip(samples, targets, strict=True):
            for rows, x in self._chunks(sample, dtype):
                logits = (x @ weight.T).T if dtype == torch.float32 else weight @ x.T
                log_p, t = (logits.contiguous() + bias).log_softmax(dim=0), target[:, rows]
                loss -= (t * log_p).sum()
                # The floor keeps denormal numbers, which are slow, out of the next product.
                residual = log_p.clamp_(min=-30).exp_().mul_(t.sum(dim=0)).sub_(t).to(dtype)
                d_weight += residual @ x
                d_bias += residual.sum(dim=1, dtype=torch.float32)
        d_weight = (d_weight - d_bias[:, None] * self.mean) / self.std
        return loss, d_weight + l2 * solution.weight, d_bias

    def _chunks(
        self, sample: FeatureSamples, dtype: torch.dtype = torch.float32
    ) -> Iterator[tuple[slice, Tensor]]:
        """The head's columns, a few rows at a time. Each overwrites the one before."""
        features, width = sample.features, sum(self.widths)
        # On a CPU, a chunk stays in the cache between the forward and the backward product.
        room = 2**21 if features.device.type == "cpu" else 2**26
        rows = min(len(sample), max(256, room // width))
        buffer = features.new_empty(rows, width, dtype=dtype)
        whole = as_one(self.columns)
        widths, levels = (self.widths, self.columns) if whole is None else ([width], [[whole]])
        for start in range(0, len(sample), rows):
            span, chunk = slice(start, start + rows), buffer[: len(sample) - start]
            if whole is not None and features.dtype == dtype == torch.bfloat16:
                yield span, features[span, whole]  # as they are stored, so no copy is needed
                continue
            for part, level in zip(chunk.split(widths, dim=1), levels, strict=True):
                part.copy_(features[span, level[0]])
                for number, columns in enumerate(level[1:], 2):
                    part.lerp_(features[span, columns].to(dtype), 1 / number)
            yield span, chunk


def _few(sample: FeatureSamples) -> FeatureSamples:
    step = -(-len(sample) // _STATISTICS_ROWS)
    return sample[::step]
