"""The rivals of probing under distribution shift: fine-tuning, from zero or from probed heads."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from qd4v_pretrain.devices import default_workers
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.network import Ensemble
from qd4v_pretrain.progress import log, progress
from qd4v_pretrain.stacking import Stacker
from qd4v_tools.readout.basis import Head
from qd4v_tools.readout.data import Data
from qd4v_tools.readout.features import POOLED, extract
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.views import View, Viewed


def fine_tune(
    start: Ensemble,
    probed: StackedHeads | None,
    fit: Data,
    held_out: Data,
    view: View,
    settings: Settings,
    device: torch.device,
) -> tuple[Ensemble, StackedHeads, dict[str, Any]]:
    """Keeps the rate and epoch with the best held-out accuracy, and fits the fusion there."""
    outputs, labels = len(start.outputs), torch.tensor(held_out.targets)
    shape = (outputs, len(fit.names))
    first = probed.own if probed else Head(torch.zeros(*shape, start.width), torch.zeros(shape))
    used, best = settings.fused(outputs), None
    for rate in settings.rates:
        for epoch, (ensemble, head) in enumerate(
            _epochs(start, first, fit, view, settings, rate, device), 1
        ):
            features = extract(
                ensemble, held_out.pictures, view, [POOLED], device, settings.batch_size
            )
            predictions = head(features[POOLED]).softmax(dim=2)
            if not predictions.isfinite().all():
                log.warning(f"At the rate {rate:g} the loss stopped being finite.")
                break
            accuracy = (predictions[used].argmax(dim=2) == labels).double().mean().item()
            log.info(f"Rate {rate:g}, epoch {epoch}: {100 * accuracy:.1f} top-1 held out.")
            if best is None or accuracy > best[0]:
                best = (accuracy, copy.deepcopy(ensemble).cpu(), head, predictions, rate, epoch)
    if best is None:
        raise InputError("Fine-tuning diverged at every rate. Lower the setting `rates`.")
    _, ensemble, head, predictions, rate, epoch = best
    stacker = Stacker(outputs)
    stacker.add(predictions, F.one_hot(labels, len(fit.names)))
    weights = stacker.solve(settings.fusion_method if len(used) > 1 else "equal", used=used)
    return (
        ensemble,
        StackedHeads(head, weights.double(), None, True),
        {"rate": rate, "epoch": epoch},
    )


def _epochs(
    start: Ensemble,
    first: Head,
    fit: Data,
    view: View,
    settings: Settings,
    rate: float,
    device: torch.device,
) -> Iterator[tuple[Ensemble, Head]]:
    """AdamW with a cosine decay. Each output has its own loss. Batch norm stays frozen."""
    ensemble = copy.deepcopy(start).to(device).requires_grad_(True)
    weight, bias = (nn.Parameter(x.to(device, torch.float32, copy=True)) for x in first)
    # The heads may have all to learn, and the backbone little.
    groups: list[dict[str, Any]] = [
        {"params": ensemble.parameters()},
        {"params": [weight, bias], "lr": 10 * rate},
    ]
    optimiser = torch.optim.AdamW(groups, rate, weight_decay=0.01)
    steps = settings.epochs * -(-len(fit.pictures) // settings.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    chance, workers = np.random.default_rng(settings.seed), default_workers(device)
    for epoch in range(settings.epochs):
        order = chance.permutation(len(fit.pictures))
        views = Viewed(fit.take(order).pictures, view, settings.seed * settings.epochs + epoch)
        loader = DataLoader(views, settings.batch_size, num_workers=min(workers, len(order) // 64))
        answers: tuple[Tensor, ...] = torch.tensor(fit.targets[order]).split(settings.batch_size)
        for batch, labels in zip(progress(loader, "Fine-tuning"), answers, strict=True):
            inputs = ensemble.normalise(batch.to(device) / 255)
            logits = Head(weight, bias)(
                ensemble.embed(inputs.contiguous(memory_format=torch.channels_last))
            )
            loss = F.cross_entropy(logits.flatten(0, 1), labels.to(device).repeat(len(logits)))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        optimiser.zero_grad()
        yield ensemble, Head(*(x.detach().cpu().double() for x in (weight, bias)))
