import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.fitting.lbfgs import minimise


@given(st.integers(0, 1000), st.sampled_from([1e-2, 1, 1e3]), st.sampled_from([0.2, 1]))
def test_it_finds_a_quadratics_minimum_however_wrong_the_scale(seed, scale, first_step):
    torch.manual_seed(seed)
    root, best = torch.randn(12, 8, dtype=torch.float64), torch.randn(8, dtype=torch.float64)
    hessian = scale * (root.T @ root + torch.eye(8))

    def evaluate(x):
        return ((x - best) @ hessian @ (x - best)).item() / 2, hessian @ (x - best)

    found = minimise(evaluate, torch.zeros_like(best), 200, 1e-14, first_step)
    torch.testing.assert_close(found, best, atol=1e-4, rtol=0)


def test_a_warm_start_with_many_small_gradients_is_not_taken_for_converged():
    best = torch.full((10_000,), 1e-3)
    found = minimise(lambda x: ((x - best).square().sum().item() / 2, x - best), 0 * best, 1, 1e-3)
    torch.testing.assert_close(found, best)


def test_a_short_first_step_saves_the_evaluation_that_would_overshoot():
    def evaluations(first_step):
        seen = []

        def evaluate(x):
            seen.append(x)
            return 2 * (x - 1).square().sum().item(), 4 * (x - 1)

        torch.testing.assert_close(
            minimise(evaluate, torch.zeros(3), 2, 0, first_step), torch.ones(3)
        )
        return len(seen)

    assert (evaluations(0.2), evaluations(1)) == (3, 4)
