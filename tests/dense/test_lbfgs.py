import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_dense.lbfgs import minimise


@given(st.integers(0, 1000), st.sampled_from([1e-2, 1, 1e3]))
def test_it_finds_a_quadratics_minimum_however_wrong_the_scale(seed, scale):
    torch.manual_seed(seed)
    root, best = torch.randn(12, 8, dtype=torch.float64), torch.randn(8, dtype=torch.float64)
    hessian = scale * (root.T @ root + torch.eye(8))

    def evaluate(x):
        return ((x - best) @ hessian @ (x - best)).item() / 2, hessian @ (x - best)

    found = minimise(evaluate, torch.zeros_like(best), 200, 1e-14)
    torch.testing.assert_close(found, best, atol=1e-4, rtol=0)


def test_a_warm_start_with_many_small_gradients_is_not_taken_for_converged():
    best = torch.full((10_000,), 1e-3)
    found = minimise(lambda x: ((x - best).square().sum().item() / 2, x - best), 0 * best, 1, 1e-3)
    torch.testing.assert_close(found, best)
