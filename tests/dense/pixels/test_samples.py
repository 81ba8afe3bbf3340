import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.pixels.samples import Sample


def sample(images, capacity, seed=0, read=lambda number: True):
    """Each cell's features are its class and the number of its image. Class 3 is ignored."""
    sampler = Sample(capacity, 2, 3, torch.device("cpu"), seed)
    for number, labels in enumerate(images):
        features = torch.stack([labels, torch.full_like(labels, number)], dim=1).float()
        reader = (lambda cells, x=features: [x[cells]]) if read(number) else None
        sampler.put(number, 4.0 * F.one_hot(labels, 4)[:, :3], reader)
    return sampler.rows()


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


def put(sample, key, labels, version=0):
    """A row's features are its image's key, the version of its labels, and its place."""
    places = torch.arange(len(labels))
    features = torch.stack([places * 0 + key, places * 0 + version, places], dim=1)
    sample.put(key, F.one_hot(labels, 4)[:, :3].float(), lambda chosen: [features[chosen]])


def new_sample(capacity, seed=0):
    return Sample(capacity, 3, 3, torch.device("cpu"), seed, torch.float32)


class LiteralSample:
    """A list of rows, each with its own chance. Labels are one class for each location."""

    def __init__(self, capacity):
        self.capacity, self.labels, self.rows = capacity, {}, []
        self.thresholds, self.generator = torch.ones(3), torch.Generator().manual_seed(0)

    def seen(self):
        return torch.tensor([sum(x.count(c) for x in self.labels.values()) for c in range(3)])

    def drop(self, key):
        del self.labels[key]
        self.rows = [row for row in self.rows if row["name"][0] != key]
        self.thresholds = torch.ones(3)

    def put(self, key, labels, version):
        if key in self.labels:
            self.drop(key)
        self.labels[key], seen = labels, self.seen().double()
        places = [place for place, label in enumerate(labels) if label < 3]
        for place, draw in zip(places, torch.rand(len(places), generator=self.generator)):  # noqa: B905
            name = (key, version, place)
            self.rows.append({"name": name, "class": labels[place], "draw": draw, "chance": 1.0})
        if seen.sum() > self.capacity:
            low, high = 0.0, float(self.capacity)
            for _ in range(60):
                quota = (low + high) / 2
                fits = seen.clamp(max=quota).sum() <= self.capacity
                low, high = (quota, high) if fits else (low, quota)
            self.thresholds = self.thresholds.minimum((quota / seen.clamp(min=1)).float())
        while True:
            self.rows = [x for x in self.rows if x["draw"] < self.thresholds[x["class"]]]
            if len(self.rows) <= self.capacity:
                break
            expected = self.thresholds * seen
            self.thresholds[expected >= 0.9 * expected.max()] *= 0.99
        for row in self.rows:
            row["chance"] = min(row["chance"], float(self.thresholds[row["class"]]))

    def weights(self):
        seen = self.seen().tolist()
        sums = [sum(1 / x["chance"] for x in self.rows if x["class"] == c) for c in range(3)]
        return {x["name"]: seen[x["class"]] / x["chance"] / sums[x["class"]] for x in self.rows}


LABELS = st.lists(st.integers(0, 3), min_size=1, max_size=60)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.none() | LABELS), min_size=1, max_size=12),
    st.integers(10, 80),
)
def test_any_puts_and_drops_give_the_rows_and_weights_of_a_literal_sample(steps, capacity):
    sample, literal = new_sample(capacity), LiteralSample(capacity)
    for version, (key, labels) in enumerate(steps):
        if labels is not None:
            put(sample, key, torch.tensor(labels), version)
            literal.put(key, labels, version)
        elif key in literal.labels:
            sample.drop(key)
            literal.drop(key)
        rows = sample.rows()
        names = map(tuple, rows.features.long().tolist())
        weights = dict(zip(names, rows.counts.sum(dim=1).tolist(), strict=True))
        assert len(weights) == len(rows) <= capacity
        assert weights == pytest.approx(literal.weights(), rel=1e-4)


def test_each_image_counts_for_its_own_pixels_after_others_were_replaced_and_dropped():
    totals = torch.zeros(4)
    for seed in range(40):
        sample = new_sample(600, seed)
        for key, size in enumerate([1000, 8000, 500, 3000]):
            put(sample, key, torch.zeros(size, dtype=torch.long))
        sample.drop(3)
        put(sample, 1, torch.zeros(300, dtype=torch.long))
        rows = sample.rows()
        totals.index_add_(0, rows.images, rows.counts[:, 0] / 40)
    assert totals.tolist() == pytest.approx([1000, 300, 500, 0], rel=0.06)


def test_a_few_strokes_that_replace_a_full_mask_are_all_kept():
    sample = new_sample(100)
    put(sample, 0, torch.zeros(50_000, dtype=torch.long))
    put(sample, 0, torch.tensor([0] * 20 + [1] * 5))
    assert sample.rows().counts.sum(dim=0).tolist() == [20, 5, 0]
    assert len(sample.rows()) == sample.seen == 25


def test_replacing_one_image_again_and_again_does_not_wear_the_others_away():
    sample = new_sample(1000)
    for key in range(5):
        put(sample, key, skewed(1)[0])
    before = int((sample.rows().images > 0).sum())
    for _ in range(300):
        put(sample, 0, skewed(1)[0])
    assert (sample.rows().images > 0).sum() > 0.9 * before
