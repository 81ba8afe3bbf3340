import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DEVICES
from sklearn.linear_model import LogisticRegression

from qd4v_dense.pixels.samples import STORAGE, FeatureSamples
from qd4v_dense.pixels.solver import Solution, Solver


def problem(seed, rows=600, width=12):
    """Correlated features of very different scales, and uneven soft labels."""
    torch.manual_seed(seed)
    hidden = torch.randn(rows, width)
    features = (hidden + 3 * torch.randn(rows, 1) + 5) * torch.logspace(-1, 1, width)
    labels = (hidden @ torch.randn(width, 3) / width**0.5 * 3 + torch.tensor([3, 0, -2])).softmax(1)
    return FeatureSamples(
        features.to(STORAGE), labels * torch.rand(rows, 1) * 64, torch.arange(rows)
    )


def objective(cells, solution, l2):
    z = (cells.features.double() - solution.mean) / solution.std
    log_p = (z @ solution.weight.double().T + solution.bias).log_softmax(dim=1)
    penalty = l2 / 2 * solution.weight.square().sum()
    return (-(cells.counts * log_p).sum() / cells.counts.sum() + penalty).item()


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=8)
@given(seed=st.integers(0, 1000), l2=st.sampled_from([1e-1, 1e-3]))
def test_the_solver_agrees_with_scikit_learn(device, seed, l2):
    cells = problem(seed)
    moved = FeatureSamples(cells.features.to(device), cells.counts.to(device), cells.images)
    solver = Solver(moved, [[slice(0, 3)], [slice(6, 12)]])
    solution = solver.solve([moved], l2, iterations=200, tolerance=1e-10)

    columns = cells.features[:, [0, 1, 2, *range(6, 12)]].double()
    z = (columns - solution.mean.cpu()) / solution.std.cpu()
    weights = (cells.counts / cells.counts.sum()).T.flatten().double()
    peer = LogisticRegression(C=1 / l2, tol=1e-10, max_iter=5000)
    peer.fit(z.repeat(3, 1), torch.arange(3).repeat_interleave(len(z)), sample_weight=weights)
    found = solver.logits(moved, solution).softmax(dim=1).cpu().numpy()
    assert found == pytest.approx(peer.predict_proba(z), abs=5e-3)


def test_an_ill_conditioned_problem_in_several_chunks_takes_few_passes():
    cells = problem(0, rows=12000, width=200)
    solver = Solver(cells, [[slice(0, 200)]])
    quick = solver.solve([cells], 1e-4)
    assert solver.rows_read <= 25 * len(cells)
    exact = solver.solve([cells], 1e-4, quick, iterations=300, tolerance=1e-10)
    assert objective(cells, quick, 1e-4) - objective(cells, exact, 1e-4) < 1e-3


def test_two_samples_are_solved_as_their_union():
    cells = problem(1)
    halves = [cells[:100], cells[100:]]
    solver = Solver(cells, [[slice(0, 12)]])
    whole, joined = (solver.solve(x, 1e-2, tolerance=1e-10).weight for x in ([cells], halves))
    torch.testing.assert_close(whole, joined, atol=2e-3, rtol=0)


def test_constant_features_and_an_unseen_class_give_finite_weights():
    cells = problem(2)
    cells.features[:, :4] = 0
    cells.counts[:, 2] = 0
    solver = Solver(cells, [[slice(0, 3)], [slice(3, 12)]])
    logits = solver.logits(cells, solver.solve([cells], 1e-4))
    assert logits.isfinite().all()
    assert (logits.argmax(dim=1) != 2).all()


def test_a_level_of_several_slices_is_their_mean():
    cells = problem(3)
    mean = cells.features.float().view(-1, 3, 4).mean(dim=1)
    literal = FeatureSamples(mean, cells.counts, cells.images)
    found = Solver(cells, [[slice(0, 4), slice(4, 8), slice(8, 12)]]).solve([cells], 1e-2)
    expected = Solver(literal, [[slice(0, 4)]]).solve([literal], 1e-2)
    torch.testing.assert_close(found.raw(), expected.raw(), atol=1e-3, rtol=1e-3)


def test_half_precision_products_reach_the_same_objective_in_as_few_passes():
    cells, found = problem(4, rows=40000, width=24), []
    for half in (False, True):
        solver = Solver(cells, [[slice(0, 8)], [slice(8, 24)]], half)
        found.append((objective(cells, solver.solve([cells], 1e-4), 1e-4), solver.rows_read))
    (full, full_reads), (half, half_reads) = found
    assert 0 < abs(half - full) < 2e-4
    assert half_reads <= 1.25 * full_reads


def test_a_shifted_solution_moves_as_the_other_did_and_keeps_its_statistics():
    own, before, after = (Solution(*torch.tensor([x, 2 * x, 3 * x, 4 * x])) for x in (1, 10, 15))
    assert own.shifted(before, after) == Solution(6, 12, 3, 4)
