"""The pre-training loss: quality plus diversity."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_pretrain import losses
from qd4v_pretrain.folding import folded_copy
from qd4v_pretrain.network import Ensemble
from qd4v_pretrain.recipe import Recipe


class Objective:
    """Gives the weighted terms of the loss for a batch. The loss is their sum."""

    def __init__(self, ensemble: Ensemble, recipe: Recipe) -> None:
        self.ensemble = ensemble
        self.recipe = recipe
        self.trunk = folded_copy(ensemble.trunk)
        self.baseline = folded_copy(ensemble.baseline)
        self.directions = losses.target_directions(recipe.members)

    def shared(self, views: Tensor) -> Tensor:
        """The trunk's last map for all views in one batch, the clean views first."""
        pictures = self.ensemble.normalise(views.transpose(0, 1).flatten(0, 1))
        return self.trunk(pictures.contiguous(memory_format=torch.channels_last))[-1]

    def __call__(self, views: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """`views` is (B, 1 + K, 3, H, W) in [0, 1], with the clean view first."""
        recipe, batch, shared = self.recipe, len(views), self.shared(views)
        branches = [*self.ensemble.outputs[:-1], self.baseline]
        maps, features, logits = [], [], []
        for branch in branches:
            last = branch(shared)
            maps.append(last[:batch])
            features.append(branch.pool(last).unflatten(0, (-1, batch)))
            logits.append(branch.classifier(features[-1][0]))

        terms = {}
        if recipe.objective == "supervised":
            errors = [
                F.cross_entropy(member, labels, label_smoothing=recipe.label_smoothing)
                for member in logits[:-1]
            ]
            terms["labels"] = recipe.label_weight * torch.stack(errors).mean()
        divergence = losses.logit_distillation(
            torch.stack(logits[:-1]), logits[-1], recipe.temperature
        )
        terms["logits"] = recipe.logit_weight * divergence.sum()
        drift = losses.map_distillation(torch.stack(maps[:-1]), maps[-1])
        terms["maps"] = recipe.map_weight * drift.sum()
        if recipe.diversity != "none":
            terms["diversity"] = recipe.diversity_weight * self._diversity(torch.stack(features))
        return terms

    def _diversity(self, features: Tensor) -> Tensor:
        if self.recipe.diversity == "pairwise":
            return losses.pairwise_diversity(losses.phenotypes(features[:-1], centred=False))
        # Targets are set from the baseline on the same views, which cancels the batch's luck.
        phenotype = losses.phenotypes(features, centred=True)
        directions = self.directions.to(phenotype)
        targets = losses.phenotype_targets(phenotype[-1], directions, self.recipe.spread)
        return (phenotype[:-1] - targets).abs().mean(dim=1).sum()
