import itertools

import torch
from samples import tiny_ensemble
from torch.nn import functional as F

from qd4v_pretrain.objectives import Objective
from qd4v_pretrain.recipe import Recipe


def test_the_supervised_objective_with_the_published_weights_is_the_published_loss():
    ensemble, views, labels = tiny_ensemble(3), torch.rand(4, 6, 3, 32, 32), torch.arange(4)
    recipe = Recipe(
        objective="supervised",
        diversity="pairwise",
        diversity_weight=0.2,
        logit_weight=0.1,
        temperature=6,
        map_weight=0,
    )
    found = sum(Objective(ensemble, recipe)(views, labels).values())

    clean, *changed = ensemble.normalise(views).unbind(dim=1)
    *logits, teacher = ensemble.classify(clean)
    error = sum(F.cross_entropy(x, labels, label_smoothing=0.1) for x in logits) / 3
    divergence = sum(
        F.kl_div((x / 6).log_softmax(1), (teacher / 6).softmax(1), reduction="batchmean")
        for x in logits
    )
    cosines = [F.cosine_similarity(ensemble.embed(clean), ensemble.embed(x), -1) for x in changed]
    pairs = itertools.combinations(torch.stack(cosines, dim=1).mean(dim=2)[:3], 2)
    diversity = sum(torch.exp(-(a - b).abs().mean()) for a, b in pairs)
    literal = 0.9 * error + 0.1 * 36 * divergence + 0.2 * diversity

    torch.testing.assert_close(found, literal)
    weight = ensemble.members[0].stage[0].conv1.weight
    gradients = [torch.autograd.grad(loss, weight)[0] for loss in (found, literal)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
