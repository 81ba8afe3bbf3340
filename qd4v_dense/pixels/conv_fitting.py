"""Trains convolutional decoders on a sample of crops."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import send
from qd4v_core.errors import InputError
from qd4v_core.fitting.muon import Muon
from qd4v_core.parallel.lanes import advance_together
from qd4v_core.progress import bar
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.crops import SIDE, Crops
from qd4v_dense.pixels.samples import FeatureSamples

BATCH = 8
_LR = 0.008
_WEIGHT_DECAY = 0.3
_WARM_UP = 0.05
_DROPOUT = 0.3
_SMOOTHING = 0.05
_CROPS_FOR_STATISTICS = 64
_TRIAL = 0.4  # of the steps come before the held-out images join


@dataclass(frozen=True)
class ConvFit:
    """`heads` are by their branches. `parts` has the crops of the first round, and those of any
    refit. `held_out_logits` gives each head's, as it is then, at the held-out sample's pixels.
    """

    heads: Mapping[int, ConvHead]
    crops: Crops
    parts: Sequence[Sequence[FeatureSamples]]
    held_out_logits: Callable[[], dict[int, Tensor]]

    def rounds(self, steps: int, seed: int, dtype: torch.dtype) -> Iterator[None]:
        """Yields once the heads have learnt from the training crops, and again after any refit.

        Unlike a pixel head, a decoder goes on from where it was, since its steps are dear.
        """
        learners = [
            ConvLearner(head, i, self.crops, torch.Generator().manual_seed(seed * 1009 + i))
            for i, head in self.heads.items()
        ]
        rows = self.parts[0][0].features
        for learner in learners:
            learner.start_anew(rows)
        first = max(1, round(_TRIAL * steps))
        schedule = [steps] if len(self.parts) == 1 else [first, max(1, steps - first)]
        for parts, own in zip(self.parts, schedule, strict=True):
            runs = [learner.run(parts, own, dtype) for learner in learners]
            with bar("Training decoders", len(runs) * own) as shown:
                advance_together(runs, rows.device, shown.update)
            yield


class ConvLearner:
    """Trains a branch's `head` in place. The loss is cross-entropy plus 1 - soft IoU."""

    def __init__(
        self, head: ConvHead, branch: int, crops: Crops, generator: torch.Generator
    ) -> None:
        self.head = head
        self.branch = branch
        self.crops = crops
        self.generator = generator

    def start_anew(self, rows: Tensor) -> None:
        """With weights from its own generator, and the statistics of these crops."""
        for layer in self.head.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
            elif isinstance(layer, nn.Conv2d):
                bound = layer.weight[0].numel() ** -0.5
                drawn = torch.rand(layer.weight.shape, generator=self.generator)
                layer.weight.copy_(bound * (2 * drawn - 1))
        self.head.coarse.get_parameter("bias").zero_()
        some = rows[:: max(1, len(rows) // _CROPS_FOR_STATISTICS)]
        for own, cells in zip(self.head.project, self.crops.maps(some, self.branch), strict=True):
            variance, mean = torch.var_mean(cells.float(), dim=(0, 2, 3), correction=0)
            own.mean.copy_(mean[:, None, None])
            own.std.copy_((variance + 0.01 * variance.mean() + 1e-8).sqrt()[:, None, None])

    def run(
        self, parts: Sequence[FeatureSamples], steps: int, dtype: torch.dtype = torch.float32
    ) -> Iterator[None]:
        """Yields after each step. Each crop comes once before any comes again. The layers compute
        in `dtype`, and their weights stay in float32.
        """
        head = self.head.train()
        counted = [(part.features, part.counts.any(dim=1).nonzero()[:, 0]) for part in parts]
        rows = [features[index] for features, own in counted for index in own.tolist()]
        optimiser = Muon(head.parameters(), _LR, _WEIGHT_DECAY)
        half = dtype == torch.bfloat16
        order: list[int] = []
        for step in range(steps):
            while len(order) < BATCH:
                order += torch.randperm(len(rows), generator=self.generator).tolist()
            batch, order = torch.stack([rows[i] for i in order[:BATCH]]), order[BATCH:]
            factor = min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
            optimiser.param_groups[0]["lr"] = _LR * factor
            with torch.enable_grad():
                # Inside another autocast, its cache would keep the weights of the first step.
                with torch.autocast(batch.device.type, torch.bfloat16, half, cache_enabled=False):
                    logits = self._logits(batch)
                _loss(logits.float(), self.crops.labels(batch)).backward()
            optimiser.step()
            optimiser.zero_grad()
            yield
        head.eval()
        if not all(x.isfinite().all() for x in head.parameters()):
            raise InputError("The decoder's weights stopped being finite. Check the backbone.")

    def _logits(self, batch: Tensor) -> Tensor:
        projected = []
        for own, cells in zip(self.head.project, self.crops.maps(batch, self.branch), strict=True):
            kept = torch.rand(*cells.shape[:2], 1, 1, generator=self.generator) >= _DROPOUT
            scale = send(kept, cells.device) / ((1 - _DROPOUT) * own.std)
            standard = cells.float().sub_(own.mean).mul_(scale).movedim(1, 3)
            projected.append(F.linear(standard, own.conv.weight.flatten(1)).movedim(3, 1))
        return self.head.decode(projected, self.crops.image(batch), (SIDE, SIDE))


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    """A label that is no class does not count."""
    classes = logits.shape[1]
    truth = (labels[:, None] == torch.arange(classes, device=labels.device)[:, None, None]).float()
    inside = truth.sum(dim=1, keepdim=True)
    logs = logits.log_softmax(dim=1)
    target = truth.lerp(inside / classes, _SMOOTHING)
    entropy = -(logs * target).sum() / inside.sum().clamp(min=1)
    found = logs.exp() * inside
    shared, own, true = (x.sum(dim=(0, 2, 3)) for x in (found * truth, found, truth))
    return entropy + 1 - (shared / (own + true - shared + 1)).sum() / (true > 0).sum().clamp(min=1)
