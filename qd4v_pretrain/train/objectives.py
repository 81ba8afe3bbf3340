"""The pre-training loss, as weighted terms: quality, distillation and diversity."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from qd4v_pretrain.measure.phenotypes import phenotypes as measure_phenotypes
from qd4v_pretrain.measure.targets import Targets
from qd4v_pretrain.train import losses
from qd4v_pretrain.train.batches import Outputs
from qd4v_pretrain.train.recipe import Recipe


def image_terms(
    recipe: Recipe, logits: Tensor | None, outputs: Sequence[Outputs], labels: Tensor
) -> dict[str, Tensor]:
    """The terms that are means over images, so that a batch can be taken in parts.

    `logits` is (branches, B, classes): MoCo's, the classifiers', or None if there are none. They
    are of the clean view. There and in `outputs` the baseline is last.
    """
    terms = {}
    if logits is not None:
        members, baseline = logits[:-1], logits[-1]
        if recipe.objective != "distill":
            supervised = recipe.objective == "supervised"
            truth = labels if supervised else torch.zeros_like(labels)
            error = F.cross_entropy(
                members.flatten(0, 1),
                truth.repeat(len(members)),
                label_smoothing=recipe.label_smoothing if supervised else 0,
            )
            terms["quality"] = recipe.quality_weight * error
        if recipe.logit_weight:
            divergence = losses.logit_distillation(members, baseline, recipe.temperature)
            terms["logits"] = recipe.logit_weight * _weighted(divergence, recipe)
        if recipe.diversity == "predictions":
            divergence = losses.prediction_divergence(members, recipe.temperature)
            terms["diversity"] = -recipe.diversity_weight * divergence
    for name, weight, (*students, teacher) in (
        ("maps", recipe.map_weight, [output.maps for output in outputs]),
        ("features", recipe.feature_weight, [output.pooled for output in outputs]),
    ):
        if weight:
            drift = losses.feature_distillation(torch.stack(students), teacher)
            terms[name] = weight * _weighted(drift, recipe)
    return terms


def _weighted(each: Tensor, recipe: Recipe) -> Tensor:
    return (each * each.new_tensor(recipe.each_closeness) if recipe.closeness else each).sum()


def phenotype_term(
    recipe: Recipe, targets: Targets, members: Tensor, baseline: Tensor, chosen: Sequence[int]
) -> Tensor:
    """From the whole batch's `Outputs.features`, for the members and for the baseline."""

    def phenotypes(features: Tensor, centred: bool) -> Tensor:
        if recipe.phenotype == "dense":
            return features.mean(dim=(2, 3))
        return measure_phenotypes(features, centred=centred)

    if recipe.diversity == "pairwise":
        term = losses.pairwise_diversity(phenotypes(members, False))
    else:
        reference = phenotypes(baseline[None], True)[0]
        term = targets.distance(phenotypes(members, True), reference, chosen, recipe.spread).sum()
    return recipe.diversity_weight * term
