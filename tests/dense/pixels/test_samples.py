import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.pixels.samples import FeatureSampler


def sample(images, capacity, seed=0, read=lambda number: True):
    """Each cell's features are its class and the number of its image. Class 3 is ignored."""
    sampler = FeatureSampler(capacity, 2, 3, torch.device("cpu"), seed)
    for number, labels in enumerate(images):
        features = torch.stack([labels, torch.full_like(labels, number)], dim=1).float()
        reader = (lambda cells, x=features: [x[cells]]) if read(number) else None
        sampler.offer(4.0 * F.one_hot(labels, 4)[:, :3], reader)
    return sampler.finish()


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=60), min_size=1, max_size=8),
    st.integers(20, 200),
)
def test_a_sample_is_bounded_and_its_features_stay_with_their_labels(images, capacity):
    cells = sample(map(torch.tensor, images), capacity)
    labelled = sum(label < 3 for image in images for label in image)
    assert len(cells) == labelled if labelled <= capacity else 0 < len(cells) <= capacity
    assert torch.equal(cells.counts.argmax(dim=1), cells.features[:, 0].long())
    assert torch.equal(cells.images, cells.features[:, 1].long())
    even, odd = (
        sample(map(torch.tensor, images), capacity, read=lambda n, rank=rank: n % 2 == rank)
        for rank in (0, 1)
    )
    assert torch.equal(even.features + odd.features, cells.features)


def skewed(count):
    labels = torch.tensor([0] * 900 + [1] * 99 + [2])
    return [labels] * count


def test_a_rare_class_keeps_every_cell_and_the_counts_stand_for_all_pixels():
    cells = sample(skewed(100), 2000)
    kept = torch.bincount(cells.features[:, 0].long()).tolist()
    assert kept[2] == 100
    assert 800 < min(kept[:2]) <= max(kept[:2]) < 1100
    assert cells.counts.sum(dim=0).tolist() == pytest.approx([360000, 39600, 400], rel=1e-4)


def test_early_and_late_images_have_the_same_chance():
    numbers = torch.cat([sample(skewed(100), 2000, seed).features[:, 1] for seed in range(3)])
    shares = torch.bincount(numbers.long() // 25) / len(numbers)
    assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.03)


def test_a_class_that_appears_only_at_the_end_finds_room():
    cells = sample(
        [torch.zeros(1000, dtype=torch.long)] * 20 + [torch.ones(50, dtype=torch.long)], 500
    )
    assert (cells.features[:, 0] == 1).sum() == 50
