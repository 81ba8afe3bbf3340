"""Trains a whole network on crops and their targets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import choose_dtype, fused_steps, send
from qd4v_core.fitting.muon import Muon
from qd4v_core.fitting.optimisers import lr_factor
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.settings import SEED, setting
from qd4v_dense.pixels.conv_head import ConvHead
from qd4v_dense.pixels.grids import resize
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.student.crops import SIDE, Batch, Targets

BATCH = 6
_BALANCE = 0.25  # a class's weight is its number of pixels to the power of minus this
_BACKBONE_LR, _MUON_LR = 0.08, 2.5  # in multiples of the schedule's
_WEIGHT_DECAY, _MUON_DECAY = 0.05, 0.1
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 8, 800, 3000


@dataclass(frozen=True)
class Schedule:
    """The defaults are the small student's, whose steps `steps_for` raises."""

    steps: int = setting(_FEWEST_STEPS, gt=0)
    lr: float = setting(0.003, gt=0)
    seed: int = setting(0, **SEED)
    flip: bool = True


def steps_for(sizes: Iterable[tuple[int, int]]) -> int:
    """By default, for images of these sizes."""
    steps = _EPOCHS * sum(map(math.prod, sizes)) // (BATCH * SIDE**2)
    return min(_MOST_STEPS, max(_FEWEST_STEPS, steps))


class Mimic(nn.Module):
    """Guesses the teacher's features from the student's last two maps. It serves training alone."""

    def __init__(self, channels: Sequence[int], wanted: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(own), nn.Conv2d(own, wanted, 1)) for own in channels
        )

    def forward(self, maps: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        first, second = (resize(f(x).float(), size) for f, x in zip(self.levels, maps, strict=True))
        return first + second


class Trainer:
    """Of a segmenter with one branch, whose teacher's features are `feature_width` wide. `trained`
    has its backbone, its head and the `Mimic`.

    Muon trains a `ConvHead`, and AdamW the rest. A stored student may have another head, and then
    has no mimic.
    """

    def __init__(self, model: Segmenter, schedule: Schedule, feature_width: int) -> None:
        self.model = model
        self.schedule = schedule
        self.trained = trained = nn.ModuleList([model.backbone, model.decoders[0].decode_head])
        self.mimic = None
        if isinstance(model.decoders[0].layers, ConvHead):
            channels = [level.channels for level in model.backbone.levels[0][2:4]]
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(schedule.seed)
                self.mimic = Mimic(channels, feature_width)
            trained.append(self.mimic.to(model.device))
        trained.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        groups = [{"params": list(part.parameters())} for part in (trained[0], trained[-1])]
        fused = fused_steps(model.device)
        adam = torch.optim.AdamW(
            groups, schedule.lr, (0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=fused
        )
        self.optimisers: dict[str, torch.optim.Optimizer] = {"optimizer": adam}
        if self.mimic:
            self.optimisers["muon"] = Muon(trained[1].parameters(), schedule.lr, _MUON_DECAY)

    def steps_from(self, first: int, targets: Targets) -> Iterator[Tensor]:
        """Yields each step's loss, at a moment when the state can be saved."""
        schedule, device = self.schedule, self.model.device
        weights = (targets.pixels.max() / targets.pixels.clamp(min=1)).clamp(max=1e4) ** _BALANCE
        weights = weights.to(device)
        groups = [group for own in self.optimisers.values() for group in own.param_groups]
        self.trained.train()
        stride = self.model.decoders[0].layers.stride
        steps = range(first, schedule.steps)
        batches = (targets.batch(schedule.seed, step, BATCH, stride) for step in steps)
        # On a CPU, cutting crops meanwhile would only take the network's cores.
        for step, batch in enumerate(batches if device.type == "cpu" else ahead(batches), first):
            loss = self._loss(Batch(*(send(x, device) for x in batch)), weights)
            loss.backward()
            for group, factor in zip(groups, (_BACKBONE_LR, 1, _MUON_LR), strict=False):
                group["lr"] = factor * schedule.lr * lr_factor(step, schedule.steps, 0.05)
            for optimiser in self.optimisers.values():
                optimiser.step()
                optimiser.zero_grad()
            yield loss.detach()
        self.trained.eval()

    def _loss(self, batch: Batch, weights: Tensor) -> Tensor:
        model = self.model
        inputs = model.normalise(255 * batch.images).contiguous(memory_format=torch.channels_last)
        half = choose_dtype("auto", model.device) == torch.bfloat16
        with torch.autocast(model.device.type, torch.bfloat16, half):
            maps = model.extract_feat(inputs)[0]
            logits = model.decoders[0].coarse_logits(maps)
            guess = self.mimic(maps[2:4], batch.features.shape[2:]) if self.mimic else None
        loss = student_loss(logits.float(), batch.chances, weights)
        return loss if guess is None else loss + feature_loss(guess, batch)


def feature_loss(guess: Tensor, batch: Batch) -> Tensor:
    """The mean squared error, with each cell weighted by how much of it lies in its image."""
    inside = F.adaptive_avg_pool2d(batch.chances.sum(dim=1), (guess.shape[2], guess.shape[3]))
    return ((guess - batch.features).square().mean(dim=1) * inside).sum() / inside.sum()


def student_loss(logits: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy, with each pixel weighted by its likeliest class, plus one less the mean soft
    IoU with those classes. Both are (B, classes, H, W). A pixel with no target does not count.
    """
    logs, inside = logits.log_softmax(dim=1), wanted.sum(dim=1, keepdim=True)
    best = wanted.max(dim=1, keepdim=True).indices
    weight = weights[best]
    entropy = -((wanted * logs).sum(dim=1, keepdim=True) * weight).sum() / (inside * weight).sum()
    found, truth = logs.exp() * inside, torch.zeros_like(wanted).scatter_(1, best, inside)
    shared, own, true = (x.sum(dim=(0, 2, 3)) for x in (found * truth, found, truth))
    ious = shared / (own + true - shared + 1)
    return entropy + 1 - ious.sum() / (true > 0).sum()
