"""The pre-training loop, for every objective, in one process or several."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from qd4v_core.fitting.optimisers import lr_factor
from qd4v_core.models.ensemble import Branch, Ensemble
from qd4v_core.parallel.processes import Processes
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.measure.targets import read_targets
from qd4v_pretrain.train import optimisation
from qd4v_pretrain.train.batches import Batches, Outputs, Pass, run_branch
from qd4v_pretrain.train.members import start_members, start_updates, statistics, statistics_kept
from qd4v_pretrain.train.moco import Contrast
from qd4v_pretrain.train.objectives import image_terms, phenotype_term
from qd4v_pretrain.train.recipe import Recipe


class Trainer:
    """Trains copies of a freshly branched ensemble's members, and puts them back at the end.

    However a batch is divided between processes and passes, the update is that of the whole.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        images: ImageFiles,
        recipe: Recipe,
        processes: Processes,
        momentum_encoder: Branch | None = None,
    ) -> None:
        device = processes.device
        self.ensemble = ensemble.to(device)
        self.recipe = recipe
        self.processes = processes
        self.batches = Batches(ensemble, images, recipe, processes)
        transforms = self.batches.transforms
        self.targets = read_targets(recipe.targets, transforms, recipe.members, recipe.roles)
        self.step, self.steps = 0, self.batches.order.steps

        self.members = start_members(ensemble, self.batches)
        self.updates = start_updates(ensemble, self.members, self.batches)
        self.average = copy.deepcopy(self.members).requires_grad_(False) if recipe.average else None
        self.contrast = None
        if recipe.objective == "moco":
            start = momentum_encoder or ensemble.baseline
            self.contrast = Contrast(start, ensemble.spec.projector[-1], self.batches).to(device)
        parts = {
            name: getattr(self, name) for name in ("members", "updates", "average", "contrast")
        }
        self.state = nn.ModuleDict({name: part for name, part in parts.items() if part is not None})

        moved = self.members if self.updates is None else self.updates
        self.parameters = [parameter for parameter in moved.parameters() if parameter.requires_grad]
        self.optimiser = optimisation.make_optimiser(self.parameters, recipe)
        self.scaler = optimisation.make_scaler(self.batches.dtype, device)
        self._run_branch: Any = torch.compile(run_branch) if recipe.compile else run_branch

    def run(self) -> Iterator[dict[str, float]]:
        """Yields each step's record, at a moment when the state can be saved."""
        if self.contrast is not None and self.step == 0:
            self.contrast.fill()
        for passes in self.batches.from_step(self.step):
            yield self.take_step(passes)
        final = self.members if self.average is None else self.average
        self.ensemble.members.load_state_dict(final.state_dict())
        for member, weight in zip(self.ensemble.members, self.recipe.each_closeness, strict=True):
            optimisation.follow(member, self.ensemble.baseline, 1 - weight * self.recipe.pull_back)

    def take_step(self, passes: Sequence[Pass]) -> dict[str, float]:
        recipe = self.recipe
        lr = recipe.lr * lr_factor(self.step, self.steps, recipe.warmup)
        self.optimiser.param_groups[0]["lr"] = lr
        self.optimiser.zero_grad()
        keys = [None if self.contrast is None else self.contrast.keys(part) for part in passes]
        updates = self.updates
        with nullcontext() if updates is None else updates.taking_gradients(not recipe.compile):
            terms = self._backward(passes, keys)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        self.processes.average([*gradients, *terms.values(), *statistics(self.members)])
        record = self._check(terms, gradients)

        self.scaler.step(self.optimiser)
        self.scaler.update()
        if self.updates is not None:
            self.updates.write()
        if self.average is not None:
            decay = optimisation.average_decay(recipe.average, self.steps)
            optimisation.follow(self.average, self.members, decay)
        if self.contrast is not None:
            joined = torch.cat([part for part in keys if part is not None], dim=1)
            self.contrast.advance(self.members, joined, torch.cat([p.indices for p in passes]))
        self.step += 1
        return {"step": self.step, "lr": lr, **record}

    def _backward(self, passes: Sequence[Pass], keys: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """Leaves gradients, and gives terms, whose means over the processes are the batch's."""
        totals: dict[str, Tensor] = {}
        only = self._forward(passes[0]) if len(passes) == 1 else None
        grad_outputs: Sequence[Tensor | None] = [None] * len(passes)
        if self.recipe.needs_phenotypes:
            # Phenotypes belong to the whole batch, so its features must all be known first.
            with torch.no_grad(), statistics_kept(self.members):
                features = [_features(only or self._forward(part)) for part in passes]
            totals["diversity"], grad_outputs = self._phenotype_gradients(features, passes)

        for part, key, grad_output in zip(passes, keys, grad_outputs, strict=True):
            outputs = only or self._forward(part)
            terms = self._image_terms(outputs, part, key)
            loss = sum(terms.values(), part.shared.new_zeros((), dtype=torch.float32)) / len(passes)
            if grad_output is not None:
                loss = loss + (_features(outputs) * grad_output).sum()
            self.scaler.scale(loss).backward()
            for name, term in terms.items():
                totals[name] = totals.get(name, 0) + term.detach() / len(passes)
        return totals

    def _forward(self, part: Pass) -> list[Outputs]:
        with self.batches.autocast():
            inputs = (part.shared, len(part), part.moves, self.batches.as_map)
            return [self._run_branch(member, *inputs) for member in self.members]

    def _phenotype_gradients(
        self, features: Sequence[Tensor], passes: Sequence[Pass]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The diversity term, and its gradient by the features of each of this process's passes."""
        processes = self.processes
        members = processes.gather(torch.cat(list(features), dim=2), dim=2).requires_grad_()
        baseline = processes.gather(torch.cat([p.baseline.features for p in passes], dim=1), dim=1)
        term = phenotype_term(self.recipe, self.targets, members, baseline, passes[0].transforms)
        (gradient,) = torch.autograd.grad(term, members)
        mine = gradient.chunk(processes.count, dim=2)[processes.rank] * processes.count
        return term.detach().clone(), mine.chunk(len(passes), dim=2)

    def _image_terms(
        self, members: Sequence[Outputs], part: Pass, keys: Tensor | None
    ) -> dict[str, Tensor]:
        outputs = [*members, part.baseline]
        stacked = torch.stack([output.logits for output in outputs])
        logits = stacked if self.ensemble.spec.num_classes else None
        if self.contrast is not None and keys is not None:
            logits = self.contrast.logits(stacked, keys, part.indices)
        return image_terms(self.recipe, logits, outputs, part.labels)

    def _check(self, terms: Mapping[str, Tensor], gradients: list[Tensor]) -> dict[str, float]:
        """Stops before a bad step is taken. This is the step's one wait for the device."""
        norm = torch.stack(torch._foreach_norm(gradients)).sum()
        *values, size = torch.stack([*terms.values(), norm]).tolist()
        loss = sum(values)
        # In float16 an overflow is expected now and then, and the scaler skips that step.
        if not math.isfinite(loss) or not (math.isfinite(size) or self.scaler.is_enabled()):
            what = f"gradient became {size}" if math.isfinite(loss) else f"loss became {loss}"
            raise self.processes.mistake(
                f"The {what} at step {self.step + 1}. Lower the setting lr (now "
                f"{self.recipe.lr}), or diversity_weight (now {self.recipe.diversity_weight}). "
                "Then --resume goes on from the last good checkpoint, if there is one."
            )
        return {"loss": loss, **dict(zip(terms, values, strict=True))}


def _features(outputs: Sequence[Outputs]) -> Tensor:
    return torch.stack([output.features for output in outputs])
