"""The rivals of probing under distribution shift: fine-tuning, from zero or from probed heads."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from qd4v_core.devices import default_workers
from qd4v_core.errors import InputError
from qd4v_core.fitting.optimisers import load_optimiser, optimiser_tensors
from qd4v_core.fitting.stacking import Stacker
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import log, progress
from qd4v_core.storage.tensor_files import load_strictly, read_tensors
from qd4v_tools.readout.basis import Head
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.data.views import Viewed
from qd4v_tools.readout.features import POOLED, extract, features_of
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.model import Readout
from qd4v_tools.readout.solvers.scores import top1

STATE_KIND = "fine-tuning state"
_AS_LIKELY = 0.001  # nats for each image


class _Tuned(nn.Module):
    """A copy of a readout's ensemble and heads, in which every layer trains."""

    def __init__(self, start: Readout) -> None:
        super().__init__()
        self.start = start
        self.ensemble = copy.deepcopy(start.ensemble)
        self.ensemble.train_only(self.ensemble.stages()).requires_grad_(True)
        copies = (x.to("cpu", torch.float32, copy=True) for x in start.heads.own)
        self.weight, self.bias = map(nn.Parameter, copies)

    @property
    def head(self) -> Head:
        return Head(self.weight.detach().cpu().double(), self.bias.detach().cpu().double())

    def optimiser(self) -> torch.optim.Optimizer:
        groups = [{"params": x} for x in (self.ensemble.parameters(), [self.weight, self.bias])]
        return torch.optim.AdamW(groups, weight_decay=0.01)

    def logits(self, data: Data, device: torch.device) -> Tensor:
        view, size = self.start.view, self.start.settings.batch_size
        return self.head(extract(self.ensemble, data.images, view, [POOLED], device, size)[POOLED])

    def train_epoch(
        self, data: Data, optimiser: torch.optim.Optimizer, lr: float, epoch: int
    ) -> None:
        """With a cosine decay. Each branch has its own loss. Batch norm stays frozen."""
        settings, device = self.start.settings, self.weight.device
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(data.images))
        seed = settings.seed * settings.epochs + epoch
        views = Viewed(data.take(order).images, self.start.view, seed)
        workers = min(default_workers(device), len(order) // 64)
        loader = DataLoader(views, settings.batch_size, num_workers=workers)
        answers = torch.tensor(data.targets[order]).to(device).split(settings.batch_size)
        for step, batch in enumerate(progress(loader, "Fine-tuning")):
            decay = (1 + math.cos(math.pi * (epoch + step / len(loader)) / settings.epochs)) / 2
            # The heads may start from zero, so they get ten times the backbone's learning rate.
            for group, factor in zip(optimiser.param_groups, (1, 10), strict=True):
                group["lr"] = factor * lr * decay
            features = features_of(
                self.ensemble, batch.to(device)[:, None], [POOLED], torch.float32
            )
            logits = Head(self.weight, self.bias)(features[POOLED])
            F.cross_entropy(logits.flatten(0, 1), answers[step].repeat(len(logits))).backward()
            optimiser.step()
            optimiser.zero_grad()


def fine_tune(start: Readout, fit: Data, held_out: Data, resources: Resources[Tensor]) -> Readout:
    """Keeps the learning rate and epoch with the best held-out accuracy, and adds them to the
    record. Each head's temperature and the fusion are fitted on the held-out images there.

    Its state is saved after each epoch.
    """
    settings, device = start.settings, resources.device
    labels = torch.tensor(held_out.targets)
    used = settings.fused(len(start.ensemble.names))
    model, best = _Tuned(start), _Tuned(start)
    state = nn.ModuleDict({"now": model, "best": best})
    initial = copy.deepcopy(model.state_dict())
    optimiser = model.to(device).optimiser()
    keeper = resources.checkpoints.keeper(resources.identity)
    record: dict[str, Any] = {"done": 0, "accuracy": -1, "chosen": None}
    if (path := resources.checkpoints.state()) is not None:
        tensors, header = read_tensors(path, STATE_KIND)
        load_optimiser(optimiser, tensors)
        load_strictly(state, tensors, path)
        record = header["record"]
        log.info(f"Resuming after {record['done']} epochs.")

    while record["done"] < len(settings.lrs) * settings.epochs:
        turn, epoch = divmod(record["done"], settings.epochs)
        lr = settings.lrs[turn]
        if not epoch:
            model.load_state_dict(initial)
            optimiser = model.optimiser()
        model.train_epoch(fit, optimiser, lr, epoch)
        predictions = model.logits(held_out, device).softmax(dim=2)
        if not predictions.isfinite().all():
            log.warning(f"At the learning rate {lr:g} the loss stopped being finite.")
            record["done"] = (turn + 1) * settings.epochs
            continue
        accuracy = top1(predictions[used], labels)
        log.info(f"Learning rate {lr:g}, epoch {epoch + 1}: {100 * accuracy:.1f} top-1 held out.")
        record["done"] += 1
        if accuracy > record["accuracy"]:
            record.update(accuracy=accuracy, chosen={"lr": lr, "epoch": epoch + 1})
            best.load_state_dict(model.state_dict())
        tensors = {**state.state_dict(), **optimiser_tensors(optimiser)}
        keeper.save_tensors(STATE_KIND, tensors, record=record)
        keeper.accept()  # these weights have just given finite predictions
    if record["chosen"] is None:
        raise InputError("Fine-tuning diverged at every learning rate. Lower the setting `lrs`.")

    logits = best.logits(held_out, device)
    scales = torch.stack([_calibrating_scale(own, labels) for own in logits])[:, None]
    head = Head(best.head.weight * scales[..., None], best.head.bias * scales)
    stacker = Stacker(len(logits))
    stacker.add((logits * scales[..., None]).softmax(dim=2), F.one_hot(labels, len(fit.names)))
    weights = stacker.solve(settings.fusion_method if len(used) > 1 else "equal", used=used)
    start.record["fit"].update(record["chosen"])
    heads = StackedHeads(head, weights.double(), None, classifies=True)
    return replace(start, ensemble=best.ensemble.cpu(), heads=heads)


def _calibrating_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """Temperature scaling. Of the scales that held-out images cannot tell apart, that nearest 1."""
    exponents = torch.arange(-16, 49, dtype=torch.float64) / 4
    losses = torch.stack([F.cross_entropy(logits * 2**x, labels) for x in exponents])
    good = exponents[losses <= losses.min() + _AS_LIKELY]
    return 2 ** good[good.abs().argmin()]
