import numpy as np
import pytest
from scipy.stats import binomtest

from qd4v_core.reporting.resampling import Resampler, draws
from qd4v_dense.pixels.scores import resampled_miou


def means(resampler, values):
    return resampler.times @ values / resampler.times.sum(axis=1)


def generated_tallies(chance, images):
    """Images differ in how hard they are, and in their classes, of which the last is rare."""
    true = chance.dirichlet([3, 1, 0.3, 0.1], images) * 1000
    tp = true * chance.beta(6, 2, (images, 1)) * [1, 0.9, 0.8, 0.6]
    false = (true - tp).sum(axis=1, keepdims=True) * chance.dirichlet([2, 2, 1, 0.5], images)
    return np.stack([tp, true, tp + false], axis=1)


@pytest.mark.parametrize("images", [8, 20])
def test_an_interval_holds_the_miou_of_other_images_nine_times_in_ten(images):
    chance, resampler = np.random.default_rng(0), Resampler(range(images))
    true = resampled_miou(generated_tallies(chance, 50_000), np.ones((1, 50_000)))[0]
    drawn = [resampled_miou(generated_tallies(chance, images), resampler.times) for _ in range(300)]
    low, high = np.array([resampler.of_percentage(scores) for scores in drawn]).T
    assert np.mean((low <= true) & (true <= high)) >= 0.9
    assert np.mean(high - low) < 7 * np.std([scores[0] for scores in drawn])


def test_an_interval_holds_r2_nine_times_in_ten():
    chance, resampler, held = np.random.default_rng(0), Resampler(range(12)), []
    for _ in range(300):
        truth, error = chance.normal(size=12), chance.normal(0, 0.5, 12)
        spread = means(resampler, truth**2) - means(resampler, truth) ** 2
        low, high = resampler.of_r2(100 * (1 - means(resampler, error**2) / spread))
        held.append(low <= 75 <= high < 100)
    assert np.mean(held) >= 0.9


@pytest.mark.parametrize(("right", "images"), [(20, 20), (0, 20), (170, 200)])
def test_an_accuracy_has_the_exact_binomial_interval_even_with_no_mistake(right, images):
    resampler = Resampler(range(images))
    found = resampler.of_percentage(100 * means(resampler, np.arange(images) < right))
    assert found == pytest.approx(100 * np.array(binomtest(right, images).proportion_ci()), abs=0.4)


def test_copies_in_one_group_count_as_one_image():
    values = np.random.default_rng(0).uniform(40, 80, 10)
    alone, grouped = Resampler(range(10)), Resampler(np.repeat(list("abcdefghij"), 7))
    expected = alone.of_percentage(means(alone, values))
    assert grouped.of_percentage(means(grouped, values.repeat(7))) == pytest.approx(expected)
    assert np.array_equal(alone.times[1:], draws(10))


@pytest.mark.parametrize("groups", [range(7), [0, 1, 2] * 50, [0] * 90 + list(range(1, 11))])
def test_few_images_or_groups_have_no_interval(groups):
    resampler = Resampler(groups)
    scores = means(resampler, np.linspace(40, 60, len(groups)))
    assert resampler.of_percentage(scores) is None
    assert resampler.of_r2(scores) is None
    assert resampler.of_difference(scores) is None


def test_five_folds_widen_an_interval_by_half_and_an_absent_class_lowers_it():
    plain, folded = Resampler(range(20)), Resampler(range(20), folds=5)
    scores = means(plain, np.linspace(50, 90, 20))
    assert folded.margin(scores) == pytest.approx(1.5 * plain.margin(scores))
    low, high = plain.of_percentage(scores)
    assert plain.of_percentage(scores, classes_shown=2 / 3) == pytest.approx([low * 2 / 3, high])
