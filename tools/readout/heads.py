"""The fitted heads of a readout and their fusion."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qd4v_tools.readout.basis import Head

_NEVER = -1e4
_ROUNDING = 1e-6


@dataclass(frozen=True)
class StackedHeads:
    """`own` has a head for each branch, and `weights` fuse their predictions.

    A `joint` head takes the fusion's place. It has a weight for each branch, and one bias.
    """

    own: Head
    weights: Tensor
    joint: Head | None
    classifies: bool

    @classmethod
    def zeros(cls, branches: int, count: int, width: int, classifies: bool) -> StackedHeads:
        """Unfitted, for `count` classes or targets and features of this `width`."""
        own = Head(torch.zeros(branches, count, width), torch.zeros(branches, count))
        return cls(own, torch.full((branches,), 1 / branches), None, classifies)

    def __call__(self, blocks: Tensor) -> Tensor:
        """(branches, n, d) to each branch's answer, then the fusion's: (branches + 1, n, K)."""
        each = self._finish(self.own(blocks))
        if self.joint is not None:
            weight, bias = self.joint
            by_branch = blocks.to(weight.dtype) @ weight.transpose(1, 2)
            fused = self._finish(by_branch.sum(dim=0) + bias)
        else:
            weights = self.weights.to(each.dtype)
            # They were rounded to float32, which alone would move a timestamp by a minute.
            if abs(weights.sum().item() - 1) < _ROUNDING:
                weights = weights / weights.sum()
            fused = (weights[:, None, None] * each).sum(dim=0)
            if self.classifies:  # least-squares weights can be negative, and need not sum to 1
                fused = fused.clamp(min=1e-30) / fused.clamp(min=1e-30).sum(dim=1, keepdim=True)
        return torch.cat([each, fused[None]])

    def _finish(self, values: Tensor) -> Tensor:
        return values.softmax(dim=-1) if self.classifies else values

    def widened(self, positions: Tensor, count: int, scales: Tensor) -> StackedHeads:
        """For `count` classes or targets, of which ours are at `positions`, and for features that
        have not been multiplied by `scales` (d,). Another class is never predicted, and another
        target is 0.
        """
        unlearnt = _NEVER if self.classifies else 0

        def widen(head: Head) -> Head:
            weight = head.weight.new_zeros(len(head.weight), count, len(scales))
            weight[:, positions] = head.weight * scales
            bias = head.bias.new_full((*head.bias.shape[:-1], count), unlearnt)
            bias[..., positions] = head.bias
            return Head(weight, bias)

        joint = None if self.joint is None else widen(self.joint)
        return StackedHeads(widen(self.own), self.weights, joint, self.classifies)

    def tensors(self) -> dict[str, Tensor]:
        found = {"own.weight": self.own.weight, "own.bias": self.own.bias, "weights": self.weights}
        if self.joint is not None:
            found.update({"joint.weight": self.joint.weight, "joint.bias": self.joint.bias})
        return found

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], classifies: bool) -> StackedHeads:
        def head(name: str) -> Head:
            return Head(tensors[f"{name}.weight"], tensors[f"{name}.bias"])

        joint = head("joint") if "joint.weight" in tensors else None
        return cls(head("own"), tensors["weights"], joint, classifies)
