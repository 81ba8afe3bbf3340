"""Trains a whole network on crops and their targets."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qd4v_core.devices import choose_dtype, fused_steps, send
from qd4v_core.fitting.optimisers import lr_factor
from qd4v_core.parallel.prefetching import ahead
from qd4v_core.settings import SEED, setting
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.student.crops import Targets

BATCH = 6
_BALANCE = 0.25  # a class's weight is its number of pixels to the power of minus this
_BACKBONE_LR = 0.25  # of the head's
_WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Schedule:
    """The defaults are the small student's."""

    steps: int = setting(800, gt=0)
    lr: float = setting(0.003, gt=0)
    seed: int = setting(0, **SEED)
    flip: bool = True


class Trainer:
    """Of a segmenter with one branch. `trained` has its backbone and its head."""

    def __init__(self, model: Segmenter, schedule: Schedule) -> None:
        self.model = model
        self.schedule = schedule
        self.trained = trained = nn.ModuleList([model.backbone, model.decoders[0].decode_head])
        trained.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        groups = [{"params": list(part.parameters())} for part in trained]
        fused = fused_steps(model.device)
        self.optimiser = torch.optim.AdamW(
            groups, schedule.lr, (0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=fused
        )

    def steps_from(self, first: int, targets: Targets) -> Iterator[Tensor]:
        """Yields each step's loss, at a moment when the state can be saved."""
        model, schedule = self.model, self.schedule
        device = model.device
        decoder = model.decoders[0]
        weights = (targets.pixels.max() / targets.pixels.clamp(min=1)).clamp(max=1e4) ** _BALANCE
        weights = weights.to(device)
        dtype = choose_dtype("auto", device)
        self.trained.train()
        steps = range(first, schedule.steps)
        batches = (
            targets.batch(schedule.seed, step, BATCH, decoder.layers.stride) for step in steps
        )
        # On a CPU, cutting crops meanwhile would only take the network's cores.
        for step, batch in enumerate(batches if device.type == "cpu" else ahead(batches), first):
            images, wanted = (send(x, device) for x in batch)
            inputs = model.normalise(255 * images).contiguous(memory_format=torch.channels_last)
            with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16):
                logits = decoder.coarse_logits(model.extract_feat(inputs)[0])
            loss = student_loss(logits.float(), wanted, weights)
            loss.backward()
            lr = schedule.lr * lr_factor(step, schedule.steps, 0.05)
            for group, factor in zip(self.optimiser.param_groups, (_BACKBONE_LR, 1), strict=True):
                group["lr"] = lr * factor
            self.optimiser.step()
            self.optimiser.zero_grad()
            yield loss.detach()
        self.trained.eval()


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
