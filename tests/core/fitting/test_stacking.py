import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from qd4v_core.fitting.stacking import Stacker


def problem(seed, noise=(0.3, 0.6, 1.0)):
    chance = np.random.default_rng(seed)
    target = chance.normal(size=(40, 3))
    shared = target + chance.normal(size=target.shape)
    predictions = np.stack([shared + s * chance.normal(size=target.shape) for s in noise])
    weights = chance.uniform(0.1, 2, 40)
    stacker = Stacker(len(noise))
    for rows in (slice(0, 25), slice(25, 40)):
        stacker.add(*map(torch.from_numpy, (predictions[:, rows], target[rows], weights[rows])))
    root = np.sqrt(weights)[:, None]
    return stacker, (predictions * root).reshape(len(noise), -1).T, (target * root).ravel()


@given(st.integers(0, 1000))
def test_the_published_form_is_least_squares_with_no_intercept(seed):
    stacker, design, target = problem(seed)
    literal = np.linalg.lstsq(design, target, rcond=None)[0]
    assert stacker.solve("least_squares").numpy() == pytest.approx(literal, abs=1e-5)


@given(st.integers(0, 1000), st.sampled_from([0, 0.01, 1]))
def test_the_default_agrees_with_a_general_constrained_optimiser(seed, shrinkage):
    stacker, design, target = problem(seed, noise=(0.1, 0.6, 4))
    scale = ((design - target[:, None]) ** 2).sum(axis=0).mean()
    literal = minimize(
        lambda w: ((design @ w - target) ** 2).sum() / scale + shrinkage * ((w - 1 / 3) ** 2).sum(),
        np.full(3, 1 / 3),
        bounds=[(0, 1)] * 3,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-13,
    )
    assert stacker.solve("simplex", shrinkage).numpy() == pytest.approx(literal.x, abs=1e-4)


def test_near_copies_get_equal_weights_where_least_squares_explodes():
    stacker, _, _ = problem(0, noise=(1e-4,) * 3)
    assert stacker.solve("least_squares").abs().max() > 20
    assert stacker.solve().tolist() == pytest.approx([1 / 3] * 3, abs=0.01)


@pytest.mark.parametrize("error", [0, 1])
def test_exact_copies_get_equal_weights_even_when_perfect(error):
    stacker, target = Stacker(2), torch.rand(5, 3)
    stacker.add(torch.stack([target + error] * 2), target)
    assert stacker.solve().tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("method", ["simplex", "least_squares", "equal"])
def test_an_output_left_out_gets_no_weight(method):
    weights = problem(0)[0].solve(method, used=[1, 2])
    assert weights[0] == 0
    assert weights[1:].sum() > 0
