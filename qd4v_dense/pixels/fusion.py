"""How the heads of an ensemble's branches become one segmenter."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from qd4v_core.errors import require
from qd4v_core.fitting.stacking import METHODS
from qd4v_core.models.features import Level
from qd4v_core.settings import FRACTION, setting
from qd4v_dense.pixels.grids import resize

# The paper's rival decoders. They fuse features, not predictions, and train one *joint* head.
JOINT_METHODS = ("concatenated_features", "averaged_features")

# Each branch's maps, one for each stage.
Pyramids = Mapping[int, Sequence[Tensor]]
Levels = Sequence[Sequence[Level]]  # which describe those maps


@dataclass(frozen=True)
class Fusion:
    """docs/segmentation.md explains each."""

    method: str = setting("simplex", choices=METHODS + JOINT_METHODS)
    shrinkage: float = setting(0.01, ge=0)
    baseline: bool = True
    per_class: bool = True
    balance: float | Literal["auto"] = setting("auto", **FRACTION)
    price: float = setting(0.0, ge=0)

    @property
    def joint(self) -> bool:
        return self.method in JOINT_METHODS


def as_probabilities(logits: Tensor) -> Tensor:
    """Of (B, classes, H, W). ONNX Runtime's own softmax is slow over any axis but the last."""
    if not torch.jit.is_tracing():
        return logits.softmax(dim=1)
    powers = (logits - logits.amax(dim=1, keepdim=True)).exp()
    return powers / powers.sum(dim=1, keepdim=True)


class Fuser(nn.Module):
    """A weighted sum of the heads' probabilities. There is a head for each of `names`, and then
    the joint one, if any.

    `weights` is (heads, classes). `offsets` are the class balance, which is added to every head's
    logits, and `class_pixels` how much of each class the heads were trained on.
    """

    weights: Tensor
    offsets: Tensor
    class_pixels: Tensor

    def __init__(self, settings: Fusion, names: Sequence[str], num_classes: int) -> None:
        super().__init__()
        self.settings, self.names = settings, list(names)
        fused = [i for i, name in enumerate(names) if settings.baseline or name != "baseline"]
        self.used = fused or [0]  # alone, the baseline is used regardless
        self.sources = [len(names)] if settings.joint else self.used
        weights = torch.zeros(len(names) + settings.joint, num_classes)
        weights[self.sources] = 1 / len(self.sources)
        self.register_buffer("weights", weights)
        self.register_buffer("offsets", torch.zeros(num_classes))
        self.register_buffer("class_pixels", torch.zeros(num_classes, dtype=torch.long))

    @property
    def needed(self) -> list[int]:
        """The heads that the fusion gives any weight."""
        return [i for i, weighs in enumerate(self.weights.any(dim=1).tolist()) if weighs]

    @property
    def pruned(self) -> list[str]:
        """The branches that could have been fused, and got no weight."""
        unneeded = set() if self.settings.joint else set(self.used) - set(self.needed)
        return [self.names[i] for i in sorted(unneeded)]

    def branch_weights(self) -> list[float]:
        """One for each branch: the mean over classes, or its equal part of a joint head."""
        if self.settings.joint:
            return [(i in self.used) / len(self.used) for i in range(len(self.names))]
        return self.weights.double().mean(dim=1).tolist()

    def forward(self, probabilities: Iterable[tuple[int, Tensor]]) -> Tensor:
        """Heads' numbers with their (..., classes, H, W), one at a time, to the fused logits."""
        total = None
        for head, own in probabilities:
            total = self.add(total, head, own)
        assert total is not None
        return self.finish(total)

    def add(self, total: Tensor | None, head: int, probabilities: Tensor) -> Tensor:
        weight = self.weights[head, :, None, None]
        return probabilities * weight if total is None else total.addcmul_(probabilities, weight)

    @staticmethod
    def finish(total: Tensor) -> Tensor:
        # Least-squares weights can be negative, and so can the sums that they give.
        return total.clamp(min=1e-30).log_()

    def distinct(self, levels: Levels, stage: int) -> list[int]:
        """The used branches, less those that share this stage's map with an earlier one."""
        names = [levels[i][stage].name for i in self.used]
        return [self.used[names.index(name)] for name in dict.fromkeys(names)]

    def join(self, pyramids: Pyramids, levels: Levels) -> list[Tensor]:
        """What the joint head reads, at the size of the first branch's maps."""
        joined = []
        for stage in range(len(levels[0])):
            first, *rest = (pyramids[i][stage] for i in self.distinct(levels, stage))
            maps = [first, *(resize(x, first.shape[2:]) for x in rest)]
            if rest and self.settings.method == "concatenated_features":
                joined.append(torch.cat(maps, dim=1))
            else:
                joined.append(torch.stack(maps).mean(dim=0) if rest else first)
        return joined

    def joint_levels(self, levels: Levels) -> list[Level]:
        """Of the maps that `join` gives."""
        pairs = zip(levels[self.used[0]], self._joint_channels(levels), strict=True)
        return [level._replace(channels=channels) for level, channels in pairs]

    def _joint_channels(self, levels: Levels) -> list[int]:
        stages = range(len(levels[0]))
        widths = [[levels[i][s].channels for i in self.distinct(levels, s)] for s in stages]
        if (method := self.settings.method) == "concatenated_features":
            return list(map(sum, widths))
        alike = all(len(set(own)) == 1 for own in widths)
        require(alike, "model.fusion.method", method, "another, as the members' widths differ")
        return [own[0] for own in widths]
