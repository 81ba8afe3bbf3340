"""The rivals of probing under distribution shift: fine-tuning, from zero or from probed heads."""

import copy
import math
from dataclasses import dataclass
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
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import log, progress
from qd4v_core.storage.tensor_files import load_strictly, read_tensors
from qd4v_tools.readout.basis import Head
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.data.views import View, Viewed
from qd4v_tools.readout.features import POOLED, embed, extract
from qd4v_tools.readout.heads import StackedHeads
from qd4v_tools.readout.settings import Settings

STATE_KIND = "fine-tuning state"
_AS_LIKELY = 0.001  # nats for each image


class _Tuned(nn.Module):
    def __init__(self, ensemble: FeatureExtractor, head: Head) -> None:
        super().__init__()
        self.ensemble = copy.deepcopy(ensemble)
        self.ensemble.train_only(self.ensemble.stages()).requires_grad_(True)
        self.weight, self.bias = (nn.Parameter(x.to("cpu", torch.float32, copy=True)) for x in head)

    @property
    def head(self) -> Head:
        return Head(self.weight.detach().cpu().double(), self.bias.detach().cpu().double())


@dataclass(frozen=True)
class FineTuning:
    """Keeps the learning rate and epoch with the best held-out accuracy. Each head's temperature
    and the fusion are fitted on the held-out images there.

    Its state is saved after each epoch.
    """

    fit: Data
    held_out: Data
    view: View
    settings: Settings
    device: torch.device

    def run(
        self, start: FeatureExtractor, first: Head, resources: Resources[Tensor]
    ) -> tuple[FeatureExtractor, StackedHeads, dict[str, Any]]:
        """Also gives the learning rate and the epoch that were kept."""
        settings = self.settings
        labels = torch.tensor(self.held_out.targets)
        used = settings.fused(len(start.names))
        model, best = _Tuned(start, first), _Tuned(start, first)
        state = nn.ModuleDict({"now": model, "best": best})
        initial = copy.deepcopy(model.state_dict())
        model.to(self.device)
        optimiser = _optimiser(model)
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
                optimiser = _optimiser(model)
            self._epoch(model, optimiser, lr, epoch)
            predictions = self._logits(model).softmax(dim=2)
            if not predictions.isfinite().all():
                log.warning(f"At the learning rate {lr:g} the loss stopped being finite.")
                record["done"] = (turn + 1) * settings.epochs
                continue
            accuracy = (predictions[used].argmax(dim=2) == labels).double().mean().item()
            log.info(
                f"Learning rate {lr:g}, epoch {epoch + 1}: {100 * accuracy:.1f} top-1 held out."
            )
            record["done"] += 1
            if accuracy > record["accuracy"]:
                record.update(accuracy=accuracy, chosen={"lr": lr, "epoch": epoch + 1})
                best.load_state_dict(model.state_dict())
            tensors = {**state.state_dict(), **optimiser_tensors(optimiser)}
            keeper.save_tensors(STATE_KIND, tensors, record=record)
            keeper.accept()  # these weights have just given finite predictions
        if record["chosen"] is None:
            raise InputError(
                "Fine-tuning diverged at every learning rate. Lower the setting `lrs`."
            )

        logits = self._logits(best)
        scales = torch.stack([_calibrating_scale(own, labels) for own in logits])[:, None]
        head = Head(best.head.weight * scales[..., None], best.head.bias * scales)
        stacker = Stacker(len(logits))
        stacker.add(
            (logits * scales[..., None]).softmax(dim=2), F.one_hot(labels, len(self.fit.names))
        )
        weights = stacker.solve(settings.fusion_method if len(used) > 1 else "equal", used=used)
        heads = StackedHeads(head, weights.double(), None, True)
        return best.ensemble.cpu(), heads, record["chosen"]

    def _logits(self, model: _Tuned) -> Tensor:
        images, size = self.held_out.images, self.settings.batch_size
        features = extract(model.ensemble, images, self.view, [POOLED], self.device, size)
        return model.head(features[POOLED])

    def _epoch(
        self, model: _Tuned, optimiser: torch.optim.Optimizer, lr: float, epoch: int
    ) -> None:
        """With a cosine decay. Each branch has its own loss. Batch norm stays frozen."""
        fit, settings, ensemble = self.fit, self.settings, model.ensemble
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(fit.images))
        views = Viewed(fit.take(order).images, self.view, settings.seed * settings.epochs + epoch)
        workers = min(default_workers(self.device), len(order) // 64)
        loader = DataLoader(views, settings.batch_size, num_workers=workers)
        answers = torch.tensor(fit.targets[order]).to(self.device).split(settings.batch_size)
        for step, batch in enumerate(progress(loader, "Fine-tuning")):
            decay = (1 + math.cos(math.pi * (epoch + step / len(loader)) / settings.epochs)) / 2
            # The heads may start from zero, so they get ten times the backbone's learning rate.
            for group, factor in zip(optimiser.param_groups, (1, 10), strict=True):
                group["lr"] = factor * lr * decay
            features = embed(ensemble, batch.to(self.device) / 255)
            logits = Head(model.weight, model.bias)(features)
            F.cross_entropy(logits.flatten(0, 1), answers[step].repeat(len(logits))).backward()
            optimiser.step()
            optimiser.zero_grad()


def _calibrating_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """Temperature scaling. Of the scales that held-out images cannot tell apart, that nearest 1."""
    exponents = torch.arange(-16, 49, dtype=torch.float64) / 4
    losses = torch.stack([F.cross_entropy(logits * 2**x, labels) for x in exponents])
    good = exponents[losses <= losses.min() + _AS_LIKELY]
    return 2 ** good[good.abs().argmin()]


def _optimiser(model: _Tuned) -> torch.optim.Optimizer:
    groups = [{"params": x} for x in (model.ensemble.parameters(), [model.weight, model.bias])]
    return torch.optim.AdamW(groups, weight_decay=0.01)
