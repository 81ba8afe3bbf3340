import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_pretrain.augment.transforms import DRAWS, read_transforms
from qd4v_pretrain.measure.phenotypes import dense_agreement, phenotypes
from qd4v_pretrain.train import losses

seeds = st.integers(0, 1000)


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(seeds, st.booleans())
def test_phenotypes_are_mean_cosines(seed, centred):
    features = noise(seed, 2, 3, 4, 5) + 1
    found = phenotypes(features, centred=centred)
    for member, k in itertools.product(range(2), range(2)):
        clean, changed = features[member, 0], features[member, k + 1]
        if centred:
            clean, changed = clean - sum(clean) / 4, changed - sum(changed) / 4
        cosines = [a @ b / (a.norm() * b.norm()) for a, b in zip(clean, changed, strict=True)]
        assert found[member, k].item() == pytest.approx(sum(cosines).item() / 4)


def test_a_constant_games_the_raw_cosine_but_not_the_centred_one():
    features = noise(0, 1, 2, 16, 8)
    assert phenotypes(features + 20, centred=False) > 0.99
    centred = [phenotypes(x, centred=True) for x in (features, features + 20)]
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


def test_feature_distillation_is_relative_to_the_baselines_energy():
    baseline = 7 * noise(0, 2, 3, 4, 4)
    members = torch.stack([baseline, 0 * baseline, 3 * baseline])
    assert losses.feature_distillation(members, baseline).tolist() == pytest.approx([0, 1, 4])


@given(seeds)
def test_feature_distillation_is_a_mean_over_images(seed):
    *members, baseline = maps = noise(seed, 3, 4, 2, 3, 3)
    for value, member in zip(
        losses.feature_distillation(maps[:-1], baseline), members, strict=True
    ):
        ratios = [
            ((m - b) ** 2).sum() / (b**2).sum() for m, b in zip(member, baseline, strict=True)
        ]
        torch.testing.assert_close(value, sum(ratios) / 4)


@given(seeds, st.integers(1, 4), st.floats(0.5, 8))
def test_prediction_divergence_is_the_mean_symmetrised_kl_of_pairs(seed, members, temperature):
    logits = noise(seed, members, 4, 6)
    pairs = list(itertools.combinations((logits / temperature).softmax(-1), 2))
    both = [((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2 / 4 for p, q in pairs]
    found = losses.prediction_divergence(logits, temperature)
    assert found.item() == pytest.approx(sum(both) / max(1, len(pairs)))


@given(seeds)
def test_contrastive_logits_give_infonce_without_an_images_own_old_keys(seed):
    queries, keys, queue = noise(seed, 2, 3, 5), noise(seed + 1, 2, 3, 5), noise(seed + 2, 2, 4, 5)
    keys, queue = (x / x.norm(dim=-1, keepdim=True) for x in (keys, queue))
    own = torch.arange(3)[:, None] == torch.tensor([0, 7, 2, 2])
    found = -losses.contrastive_logits(queries, keys, queue, own, 0.2).log_softmax(-1)[..., 0]
    for member, image in itertools.product(range(2), range(3)):
        query = queries[member, image] / queries[member, image].norm()
        positive = math.exp(query @ keys[member, image] / 0.2)
        negatives = sum(math.exp(query @ key / 0.2) for key in queue[member][~own[image]])
        assert found[member, image].item() == pytest.approx(math.log(1 + negatives / positive))


@pytest.mark.parametrize("name", ["flip", "vflip", "crop", "scale", "shift", "rotation", "context"])
def test_a_map_that_follows_the_geometry_agrees_and_one_that_stays_does_not(name):
    torch.manual_seed(0)
    images = F.interpolate(torch.rand(6, 3, 4, 4), 64, mode="bicubic")
    (transform,), draws = read_transforms([name]), torch.rand(6, DRAWS)
    clean, seen = (F.avg_pool2d(x, 4) for x in (images, transform.apply(images, draws)))
    assert dense_agreement(clean, seen, lambda x: transform.move(x, draws)).min() > 0.85
    assert dense_agreement(clean, seen, lambda x: x).mean() < 0.75


def test_the_dense_phenotype_is_the_literal_mean_over_matching_cells():
    clean, seen = torch.randn(2, 1, 5, 3, 3, generator=torch.Generator().manual_seed(0))
    ours, theirs = (x[0].flatten(1).T - x[0].mean(dim=(1, 2)) for x in (clean, seen))
    cosines = [
        F.cosine_similarity(ours[3 * y + 2 - x], theirs[3 * y + x], dim=0)
        for y in range(3)
        for x in range(3)
    ]
    found = dense_agreement(clean + 9, seen, lambda x: x.flip(-1))
    assert found.item() == pytest.approx(torch.stack(cosines).mean().item(), abs=1e-5)
