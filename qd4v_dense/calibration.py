"""What trained heads learn from held-out pictures: the fusion weights and the class balance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qd4v_dense.heads import FusedHeads
from qd4v_dense.scores import summarise
from qd4v_pretrain.errors import require
from qd4v_pretrain.stacking import METHODS, Stacker

_BALANCES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)


@dataclass(frozen=True)
class Fusion:
    """`baseline` says whether it is fused with the members. Alone, it is used regardless."""

    method: str = "simplex"
    shrinkage: float = 0.01
    baseline: bool = True

    def __post_init__(self) -> None:
        key = "model.decode_head.fusion."
        require(self.method in METHODS, key + "method", self.method, f"one of {METHODS}")
        number = isinstance(self.shrinkage, int | float) and 0 <= self.shrinkage < float("inf")
        require(number, key + "shrinkage", self.shrinkage, "zero or more")
        require(isinstance(self.baseline, bool), key + "baseline", self.baseline, "True or False")

    def used(self, names: Sequence[str]) -> list[int]:
        return [i for i, name in enumerate(names) if self.baseline or name != "baseline"] or [0]


class Calibration:
    """Reads held-out logits a batch at a time, in constant memory, and then adjusts the heads.

    The most probable class maximises pixel accuracy, but mIoU counts a rare class as much as a
    common one. So each logit is lowered by `balance` times the log of its class's share of the
    training pixels. ``'auto'`` takes the balance with the best mean held-out mIoU of the outputs.
    """

    def __init__(
        self, heads: FusedHeads, fusion: Fusion, names: Sequence[str], balance: float | str
    ) -> None:
        self.heads, self.fusion, self.names = heads, fusion, names
        self.balances = _BALANCES if balance == "auto" else (float(balance),)
        self.stacker = Stacker(len(names))
        shape = (len(self.balances), len(names), 3, heads.num_classes)
        self.tallies = torch.zeros(shape, dtype=torch.float64, device=heads.weights.device)

    def add(self, logits: Tensor, counts: Tensor) -> None:
        """`logits` is (outputs, cells, classes), and `counts` their pixels (cells, classes)."""
        pixels = counts.sum(dim=1)
        self.stacker.add(logits.softmax(dim=2), counts / pixels[:, None].clamp(min=1e-12), pixels)
        for output, own in enumerate(logits):
            self.tallies[:, output] += self._tally(own, counts)

    def score(self, logits: Tensor, counts: Tensor) -> float:
        """The mIoU of one output's logits (cells, classes), at its best balance."""
        return max(summarise(tallies)["mIoU"] for tallies in self._tally(logits, counts))

    @torch.no_grad()
    def apply(self) -> float:
        """Set the fusion weights and shift the heads' biases. Gives the balance that was used."""
        used = self.fusion.used(self.names)
        method = self.fusion.method if len(used) > 1 else "equal"
        self.heads.weights.copy_(self.stacker.solve(method, self.fusion.shrinkage, used))
        scores = [sum(summarise(t)["mIoU"] for t in tallies) for tallies in self.tallies]
        balance = self.balances[scores.index(max(scores))]
        for head in self.heads.heads:
            head.bias.add_(self._offsets(balance))
        return balance

    def _tally(self, logits: Tensor, counts: Tensor) -> Tensor:
        """(balances, 3, classes): the pixels that are right, true and predicted."""
        counts, tallies = counts.double(), torch.zeros_like(self.tallies[:, 0])
        for balance, (right, true, predicted) in zip(self.balances, tallies, strict=True):
            guess = (logits + self._offsets(balance)).argmax(dim=1)
            right.index_add_(0, guess, counts.gather(1, guess[:, None])[:, 0])
            true += counts.sum(dim=0)
            predicted.index_add_(0, guess, counts.sum(dim=1))
        return tallies

    def _offsets(self, balance: float) -> Tensor:
        pixels = self.heads.class_pixels.float()
        rarity = (pixels.max() / pixels).log()
        return balance * torch.where(pixels > 0, rarity, 0)  # never favour a class never seen
