import pytest
import torch
from samples import levels_of
from torch.nn import functional as F

from qd4v_core.errors import InputError
from qd4v_dense.pixels.columns import Columns
from qd4v_dense.pixels.fitting import SolverSettings, fit_heads
from qd4v_dense.pixels.fusion import Fuser, Fusion
from qd4v_dense.pixels.heads import LinearHead
from qd4v_dense.pixels.samples import STORAGE, FeatureSamples, Training, bytes_per_location
from qd4v_dense.pixels.solver import Solver

NAMES = ["member 0", "baseline"]


def cells(rows, noise, seed):
    """The member's 30 columns are pure noise. One of the baseline's carries the label."""
    torch.manual_seed(seed)
    labels, features = torch.randint(2, (rows,)), torch.randn(rows, 60)
    features[:, 30] = labels + noise * features[:, 30]
    return FeatureSamples(features.to(STORAGE), F.one_hot(labels).float(), torch.arange(rows))


def fit(train, held_out, **settings):
    heads, fuser = [LinearHead([30], 2) for _ in NAMES], Fuser(Fusion(balance=0), NAMES, 2)
    columns = Columns(levels_of([30], 0, 2), [0], fuser)
    return (
        heads,
        fit_heads(heads, fuser, columns, Training(train), held_out, SolverSettings(**settings)),
        fuser,
    )


def test_l2_is_strong_on_scarce_noisy_data_and_weak_where_the_signal_is_faint():
    def faint(seed):
        """The label is a small difference between two columns."""
        found = cells(4000, 0.1, seed)
        found.features[:, 30] = found.features[:, 31] + 0.03 * found.features[:, 30]
        return found

    assert fit(cells(80, 0.5, 0), cells(20000, 0.5, 1))[1]["l2"] >= 1e-2
    assert fit(faint(0), faint(1))[1]["l2"] <= 3e-4


def test_the_useful_output_gets_the_weight():
    assert fit(cells(500, 0.3, 0), cells(500, 0.3, 1))[2].branch_weights()[1] > 0.9


def test_refitting_changes_the_heads_but_keeps_the_weights():
    plain, refitted = (fit(cells(99, 1, 0), cells(99, 1, 1), refit=r) for r in (False, True))
    assert torch.equal(plain[2].weights, refitted[2].weights)
    assert not torch.equal(plain[0][1].bias, refitted[0][1].bias)


def test_each_refitted_head_is_the_one_that_a_solve_from_nothing_gives():
    samples = [cells(600, 0.5, 0), cells(300, 1, 1)]
    for index, head in enumerate(fit(*samples, l2=0.01)[0]):
        own = slice(30 * index, 30 * index + 30)
        solver = Solver(samples[0], [[own]])
        alone = solver.logits(samples[1], solver.solve(samples, 0.01, tolerance=1e-9))
        found = head.eval()([samples[1].features[:, own, None, None].float()]).flatten(1)
        torch.testing.assert_close(found.softmax(1), alone.softmax(1), atol=0.02, rtol=0)


def test_the_budget_bounds_the_sample():
    columns = Columns(
        levels_of([256, 512, 1024, 2048], 3, 6), (1, 2, 3), Fuser(Fusion(), "abcdef", 19)
    )

    def total(gigabytes, weights=4 * 10**8):
        return sum(SolverSettings(gigabytes).capacities(columns, 19, weights)[0])

    assert (total(6) - total(4)) * bytes_per_location(columns.width, 19) == pytest.approx(
        2e9, rel=1e-3
    )
    assert total(400, 0) == SolverSettings().max_locations
    with pytest.raises(InputError, match="Raise it to") as refusal:
        total(2)
    assert total(float(str(refusal.value).split()[-3])) >= 10_000
