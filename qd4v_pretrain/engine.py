"""The pre-training loop."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.folders import Pictures
from qd4v_pretrain.network import Ensemble
from qd4v_pretrain.objectives import Objective
from qd4v_pretrain.progress import progress
from qd4v_pretrain.recipe import Recipe
from qd4v_pretrain.updates import input_whiteners, relative_updates, size_of
from qd4v_pretrain.views import Views

_WHITENING_PICTURES = 48


def train_members(
    ensemble: Ensemble, pictures: Pictures, recipe: Recipe, device: torch.device
) -> Iterator[dict[str, float]]:
    """Give the ensemble new members and train them, yielding each step's loss terms."""
    generator = torch.Generator().manual_seed(recipe.seed)
    ensemble.branch(recipe.members)
    # The classifiers stay the baseline's: a few thousand pictures only damage a thousand classes.
    stages = [member.stage for member in ensemble.outputs[:-1]]
    for member in ensemble.outputs[:-1]:
        member.classifier.requires_grad_(False)
        _nudge(member.stage, recipe.nudge, generator)
    ensemble.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    objective = Objective(ensemble.train(), recipe)
    views = Views(pictures, ensemble.spec.preprocessing, recipe.size, min_crop=recipe.min_crop)

    def batches(count: int) -> DataLoader:
        keys: Any = _keys(len(views), count, recipe.batch_size, generator)
        return DataLoader(views, batch_sampler=keys, num_workers=recipe.workers)

    def run_baseline() -> None:
        for batch, _ in batches(-(-_WHITENING_PICTURES // recipe.batch_size)):
            ensemble.baseline(objective.shared(batch.to(device)))

    whiteners = input_whiteners(ensemble.baseline.stage, run_baseline) if recipe.whiten else {}
    with ExitStack() as stack:
        for stage in stages:
            stack.enter_context(relative_updates(stage, whiteners))
        steps = [parameter for stage in stages for parameter in stage.parameters()]
        optimiser = torch.optim.Adam(steps, recipe.rate, betas=(0.9, 0.99))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: rate_factor(i, recipe))
        stream = progress(batches(recipe.steps), "Pre-training", recipe.steps)
        for step, (batch, labels) in enumerate(stream, 1):
            terms = objective(batch.to(device), labels.to(device))
            loss = torch.stack(list(terms.values())).sum()
            if not loss.isfinite():
                raise InputError(
                    f"The loss became {loss.item()} at step {step}. Lower the setting rate "
                    f"(now {recipe.rate}), or diversity_weight (now {recipe.diversity_weight})."
                )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            yield {"step": step, "loss": loss.item(), **{k: v.item() for k, v in terms.items()}}
    ensemble.eval()


def rate_factor(step: int, recipe: Recipe) -> float:
    """Linear warm-up from a hundredth of the rate, then cosine decay to zero."""
    warmup = int(recipe.warmup * recipe.steps)
    if step < warmup:
        return 0.01 + 0.99 * step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / max(1, recipe.steps - warmup))) / 2


@torch.no_grad()
def _nudge(stage: nn.Module, amount: float, generator: torch.Generator) -> None:
    """Members that start identical get identical gradients, unless their targets differ."""
    for parameter in stage.parameters():
        noise = torch.randn(parameter.shape, generator=generator).to(parameter)
        parameter.add_(noise, alpha=amount * size_of(parameter))


def _keys(
    pictures: int, batches: int, batch_size: int, generator: torch.Generator
) -> Iterator[list[tuple[int, int]]]:
    """Batches of (index, seed), in reshuffled passes over the pictures."""
    order: list[int] = []
    for _ in range(batches):
        while len(order) < batch_size:
            order = torch.randperm(pictures, generator=generator).tolist() + order
        seeds = torch.randint(2**31, (batch_size,), generator=generator).tolist()
        yield [(order.pop(), seed) for seed in seeds]
