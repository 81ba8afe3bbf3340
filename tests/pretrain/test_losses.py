import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_pretrain import losses

seeds = st.integers(0, 1000)


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(seeds, st.booleans())
def test_phenotypes_are_mean_cosines(seed, centred):
    features = noise(seed, 2, 3, 4, 5) + 1
    found = losses.phenotypes(features, centred=centred)
    for member, k in itertools.product(range(2), range(2)):
        clean, changed = features[member, 0], features[member, k + 1]
        if centred:
            clean, changed = clean - sum(clean) / 4, changed - sum(changed) / 4
        cosines = [a @ b / (a.norm() * b.norm()) for a, b in zip(clean, changed, strict=True)]
        assert found[member, k].item() == pytest.approx(sum(cosines).item() / 4)


def test_a_constant_games_the_raw_cosine_but_not_the_centred_one():
    features = noise(0, 1, 2, 16, 8)
    assert losses.phenotypes(features + 20, centred=False) > 0.99
    centred = [losses.phenotypes(x, centred=True) for x in (features, features + 20)]
    torch.testing.assert_close(*centred)


@given(seeds, st.integers(1, 5))
def test_pairwise_diversity_is_the_published_sum(seed, members):
    rows = noise(seed, members, 5)
    pairs = itertools.combinations(rows, 2)
    literal = sum(math.exp(-sum(abs(a - b)) / 5) for a, b in pairs)
    assert losses.pairwise_diversity(rows).item() == pytest.approx(literal)


@given(seeds, st.floats(0.5, 8))
def test_logit_distillation_is_the_divergence_from_the_baseline(seed, temperature):
    *members, baseline = logits = noise(seed, 3, 4, 6)
    found = losses.logit_distillation(logits[:-1], baseline, temperature)
    p = (baseline / temperature).softmax(-1)
    for value, member in zip(found, members, strict=True):
        q = (member / temperature).softmax(-1)
        torch.testing.assert_close(value, temperature**2 * (p * (p / q).log()).sum() / 4)


def test_map_distillation_is_relative_to_the_baselines_energy():
    baseline = 7 * noise(0, 2, 3, 4, 4)
    members = torch.stack([baseline, 0 * baseline, 3 * baseline])
    assert losses.map_distillation(members, baseline).tolist() == pytest.approx([0, 1, 4])


@pytest.mark.parametrize("members", [3, 5, 6, 32])
def test_targets_differ_and_spread_over_several_axes(members):
    directions = losses.target_directions(members)
    assert len(directions.unique(dim=0)) == members
    assert torch.linalg.matrix_rank(directions - directions.mean(dim=0)) >= 2


def test_targets_stay_below_perfect_invariance():
    directions = torch.tensor([[1.0, 1, -1]])
    targets = losses.phenotype_targets(torch.tensor([0.2, 0.9, 0.9]), directions, 0.3)
    assert targets[0].tolist() == pytest.approx([0.5, 0.95, 0.6])
