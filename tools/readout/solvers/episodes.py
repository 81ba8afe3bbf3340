"""N-way K-shot episodes, solved many at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.errors import InputError, some
from qd4v_core.progress import log, progress
from qd4v_tools.readout.basis import Basis
from qd4v_tools.readout.solvers.logistic import fit_logistic

_BATCH_VALUES = 20_000_000


def draw_episodes(
    labels: np.ndarray, names: Sequence[str], shape: tuple[int, int, int, int], seed: int
) -> np.ndarray:
    """`shape` is episodes, ways, shots and queries. Gives rows (episodes, ways, shots + queries).

    There are fewer queries if too few classes have so many images.
    """
    episodes, ways, shots, queries = shape
    sizes = np.bincount(labels, minlength=len(names))
    if (sizes > 0).sum() < ways:
        raise InputError(
            f"There are {(sizes > 0).sum()} classes, too few for {ways} ways. Lower --ways."
        )
    enough = int(np.sort(sizes)[-ways])
    if enough <= shots:
        raise InputError(
            f"{shots} shots and a query need {shots + 1} images of each of {ways} classes, but "
            f"they have {enough} or more. Lower --shots or --ways, or add images."
        )
    if enough < shots + queries:
        queries = enough - shots
        log.warning(f"The classes are small, so each gives {queries} queries.")
    if small := [name for name, n in zip(names, sizes, strict=True) if 0 < n < shots + queries]:
        log.warning(f"Left out, with fewer than {shots + queries} images: {some(small)}.")
    members = [
        np.flatnonzero(labels == label) for label in np.flatnonzero(sizes >= shots + queries)
    ]
    chance = np.random.default_rng(seed)
    chosen = (chance.choice(len(members), ways, replace=False) for _ in range(episodes))
    return np.array(
        [[chance.choice(members[x], shots + queries, replace=False) for x in own] for own in chosen]
    )


def solve_episodes(
    blocks: Tensor, rows: Tensor, shots: int, penalty: float, used: Sequence[int], stack: bool
) -> tuple[Tensor, Tensor]:
    """Accuracies (episodes, branches + 1), the fusion's last, and weights (episodes, branches).

    `blocks` is (branches, n, d). With `stack`, the weights are fitted by least squares on each
    support set, as published. Otherwise they are equal.
    """
    ways, device = rows.shape[1], blocks.device
    truth = torch.arange(ways, device=device)[:, None].expand(rows.shape[1:])
    taught, asked = truth[:, :shots].flatten(), truth[:, shots:].flatten()
    budget = 8 * _BATCH_VALUES if blocks.is_cuda else _BATCH_VALUES
    size = max(1, budget // (rows[0].numel() * blocks.shape[2]))
    accuracies, weights = [], []
    for batch in progress(rows.to(device).split(size), "Solving episodes"):
        support, queries = batch[..., :shots].flatten(1), batch[..., shots:].flatten(1)
        seen, found = [], []
        for features in blocks:
            inputs, labels = features[support], taught.expand(len(batch), -1)
            head = fit_logistic(Basis(inputs), labels, ways, penalty)
            head = head._replace(weight=head.weight.to(features.dtype))
            seen.append(head(inputs).softmax(dim=2))
            found.append(head(features[queries]).softmax(dim=2))
        own = torch.zeros(len(batch), len(blocks), dtype=torch.float64, device=device)
        own[:, list(used)] = 1 / len(used)
        if stack and len(used) > 1:
            design = torch.stack([seen[branch].flatten(1) for branch in used], dim=2)
            own[:, list(used)] = torch.linalg.pinv(design) @ F.one_hot(taught).flatten().double()
        each = torch.stack(found, dim=1)
        each = torch.cat([each, torch.einsum("eo,eoqk->eqk", own, each)[:, None]], dim=1)
        accuracies.append((each.argmax(dim=3) == asked).double().mean(dim=2))
        weights.append(own)
    return torch.cat(accuracies).cpu(), torch.cat(weights).cpu()


def interval(values: Tensor) -> list[float]:
    """95%, for the mean of two or more draws."""
    half = stats.t.ppf(0.975, len(values) - 1) * values.std().item() / len(values) ** 0.5
    return [values.mean().item() - half, values.mean().item() + half]
