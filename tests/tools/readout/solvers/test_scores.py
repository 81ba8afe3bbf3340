import numpy as np
import pytest
import torch
from sklearn import metrics

from qd4v import error_bound
from qd4v_core.reporting.resampling import draws
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.scoring import resampled, score_all
from qd4v_tools.readout.solvers import scores

BOUND = {"samples": 100, "members": 5, "train_fraction": 0.75, "feature_norm": 2, "head_norm": 3}
BOUND |= {"head_l2": 4, "fusion_l2": 6, "delta": 0.04}


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_the_scores_are_scikit_learns():
    torch.manual_seed(0)
    logits, labels = torch.randn(50, 5), torch.randint(4, (50,))
    assert scores.top1(logits, labels) == metrics.accuracy_score(labels, logits.argmax(dim=1))
    balanced = metrics.balanced_accuracy_score(labels, logits.argmax(dim=1))
    assert scores.mean_per_class(logits, labels) == pytest.approx(balanced)

    targets = (logits + torch.randn(50, 5) + torch.arange(5)).double()
    assert scores.r2_flat(logits, targets) == pytest.approx(
        metrics.r2_score(targets.ravel(), logits.ravel())
    )
    targets[:10], targets[10:, 4] = torch.nan, 0.1
    literal = metrics.r2_score(targets[10:, :4], logits[10:, :4], multioutput="raw_values")
    np.testing.assert_allclose(scores.r2_each(logits, targets), [*literal, np.nan])


def test_pck_counts_visible_points_within_a_twentieth_of_the_box():
    units = torch.tensor([[200, 100]]) / 80  # a 200x100 image, and a box whose longer side is 80
    misses = torch.tensor([[3.9, 0], [0, 4.1], [3, 2.5], [0, 0]]) / torch.tensor([200, 100])
    targets = torch.tensor([[0.5] * 6 + [torch.nan] * 2])
    assert scores.pck(0.5 + misses.view(1, 8), targets, units) == pytest.approx(2 / 3)


def test_the_bound_is_the_theorem_worked_by_hand():
    # ln(4/d) = 4.60517, ln(4N/d) = 6.21461 and ln(1/d) = 3.21888.
    assert error_bound(0.1, **BOUND) == pytest.approx(
        0.1 + 0.12839 + 0.07051 + 0.24279 + 0.38059, abs=1e-4
    )
    with pytest.raises(ValueError, match="train_fraction"):
        error_bound(0.1, **{**BOUND, "train_fraction": 1})


@pytest.mark.parametrize("metric", ["top1", "mean_per_class", "R2", "PCK"])
def test_a_resampled_score_is_that_of_the_drawn_images(metric):
    chance, classes = np.random.default_rng(0), metric in ("top1", "mean_per_class")
    targets = chance.integers(4, size=9) if classes else chance.random((9, 4))
    guesses = torch.tensor(
        chance.random((9, 4)) if classes else targets + chance.normal(0, 0.04, (9, 4))
    )
    if not classes:
        targets[:6, 2:] = np.nan
    kind, units = ("classes", None) if classes else ("keypoints", np.ones((9, 2)))
    data = Data(kind, list("abcd"), [None] * 9, targets, np.zeros(9), units)
    times = draws(9)[:40]
    rows = [np.repeat(np.arange(9), own) for own in times]
    literal = [score_all(guesses[x].expand(2, -1, -1), data.take(x))["fused"][metric] for x in rows]
    assert resampled(guesses, data, metric, times) == pytest.approx(literal)
