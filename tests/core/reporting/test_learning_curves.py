import numpy as np
import pytest

from qd4v_core.reporting.learning_curves import advice_from, among_groups, as_curve
from qd4v_core.reporting.resampling import Resampler
from qd4v_core.storage.upgrades import upgraded_results


def curve(scores, noise, images=16, seed=0):
    """Each image's score strays by so much `noise` from each point's, which is their mean."""
    resampler, points = Resampler(range(images)), {}
    strays = np.random.default_rng(seed).normal(0, noise, (3, images))
    for count, score, own in zip((5, 10, 20), scores, strays, strict=True):
        points[count] = resampler.times @ (score + own - own.mean()) / images
    return as_curve(points, resampler, "mIoU", "a head")


def test_a_sure_slope_gives_advice():
    rising = curve((40, 43, 46), noise=1)
    assert rising["gain_per_doubling"] == pytest.approx(3)
    assert advice_from(rising).startswith("More labels would probably help")
    assert "change little" in advice_from(curve((40, 40.1, 40.2), noise=1))
    assert "at the top" in advice_from(curve((98, 99.5, 100), noise=0))


@pytest.mark.parametrize(
    ("scores", "noise", "images"),
    [
        ((40, 43, 46), 20, 16),  # the scored images disagree
        ((40, 40.1, 40.2), 20, 16),
        ((40, 57, 57.4), 1, 16),  # the first quarter lacked a class
        ((40, 43, 46), 0.1, 3),
    ],
)
def test_a_slope_within_its_noise_gives_none(scores, noise, images):
    assert advice_from(curve(scores, noise, images)) is None


def test_frames_of_a_few_scenes_give_no_advice():
    rising = curve((40, 43, 46), noise=1)
    assert among_groups(rising, range(16))["gain_interval"] == pytest.approx(
        rising["gain_interval"]
    )
    assert advice_from(among_groups(rising, [0, 1, 2, 3] * 4)) is None


def test_one_point_is_no_curve_and_a_stored_curve_with_no_noise_gives_no_advice():
    assert curve((np.nan, np.nan, 40), noise=1) is None
    stored = {"learning_curve": {"scores": [40, 45, 50], "gain_per_doubling": 5, "scored_on": 99}}
    assert advice_from(upgraded_results(stored)["learning_curve"]) is None
