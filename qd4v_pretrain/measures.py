"""Measures each output of an ensemble: how invariant it is, and how good."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from qd4v_pretrain.folders import Pictures
from qd4v_pretrain.folding import folded_copy
from qd4v_pretrain.losses import phenotypes
from qd4v_pretrain.network import Ensemble
from qd4v_pretrain.progress import progress
from qd4v_pretrain.views import TRANSFORMS, Views


@torch.no_grad()
def measure_invariance(
    ensemble: Ensemble, pictures: Pictures, size: int, most: int = 128
) -> dict[str, Any]:
    """Raw and centred phenotypes, a row for each output, on up to `most` evenly spaced pictures."""
    count = len(pictures.paths)
    chosen = torch.linspace(0, count - 1, min(most, count)).round().long().tolist()
    views = Views(pictures, ensemble.spec.preprocessing, size)
    network = folded_copy(ensemble)
    parts = [
        network.embed(batch.flatten(0, 1)).unflatten(1, batch.shape[:2])
        for batch, _ in _batches(network, views, chosen, 4, "Measuring invariance")
    ]
    features = torch.cat(parts, dim=1).transpose(1, 2)
    return {
        "transforms": list(TRANSFORMS),
        "raw": phenotypes(features, centred=False).tolist(),
        "centred": phenotypes(features, centred=True).tolist(),
    }


@torch.no_grad()
def measure_quality(ensemble: Ensemble, pictures: Pictures, most: int = 500) -> dict[str, Any]:
    """In percent, at the backbone's own picture size, for each output and then for their mean.

    ``top1`` is None without labels. ``agreement`` is with the baseline's class; it alone is no
    reason to read a large folder, so without labels `most` evenly spaced pictures are used.
    """
    steps = ensemble.spec.preprocessing
    count = len(pictures.paths)
    chosen = range(0, count, 1 if pictures.labels else -(-count // most))
    network = folded_copy(ensemble)
    views = Views(pictures, steps, steps.size, transforms=())
    guesses, truth = [], []
    for batch, labels in _batches(network, views, chosen, 8, "Measuring quality"):
        probabilities = network.classify(batch[:, 0]).softmax(dim=-1)
        both = torch.cat([probabilities, probabilities.mean(dim=0, keepdim=True)])
        guesses.append(both.argmax(dim=-1).cpu())
        truth.append(labels)
    guess = torch.cat(guesses, dim=1)

    def share(target: Tensor) -> list[float]:
        return (100 * (guess == target).double().mean(dim=1)).tolist()

    top1 = share(torch.cat(truth)) if pictures.labels else None
    return {"top1": top1, "agreement": share(guess[-2])}


def _batches(
    network: Ensemble, views: Views, chosen: Sequence[int], batch_size: int, label: str
) -> Iterable[tuple[Tensor, Tensor]]:
    device = next(network.parameters()).device
    loader = DataLoader(views, batch_size, sampler=[(index, index) for index in chosen])
    for batch, labels in progress(loader, label):
        yield network.normalise(batch.to(device)), labels
