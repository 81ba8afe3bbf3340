import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qd4v_core.fitting.muon import Muon, orthogonalised


def literal(matrix, steps=5):
    x = matrix / matrix.norm()
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40), st.integers(1, 40))
def test_the_iteration_on_the_gram_matrix_is_the_published_one(seed, rows, columns, rank):
    torch.manual_seed(seed)
    matrix = torch.randn(rows, rank) @ torch.randn(rank, columns) * 1e-3
    expected = literal(matrix.double()).float()
    torch.testing.assert_close(orthogonalised(matrix), expected, atol=0.02, rtol=0)
    assert not orthogonalised(0 * matrix).any()


@given(st.integers(0, 999), st.integers(32, 100), st.integers(32, 300))
def test_in_bfloat16_it_stays_near_that_and_never_diverges(seed, rows, columns):
    torch.manual_seed(seed)
    matrix = torch.randn(rows, columns) * torch.logspace(0, -2, rows)[:, None]
    matrix = torch.linalg.qr(torch.randn(rows, rows))[0] @ matrix
    found, expected = orthogonalised(matrix, torch.bfloat16), literal(matrix.double(), 4).float()
    assert (found - expected).norm() < 0.15 * expected.norm()
    assert torch.linalg.matrix_norm(found, 2) < 1.3
    assert not orthogonalised(0 * matrix, torch.bfloat16).any()


def train(model, optimiser, inputs, targets, steps, clip=False):
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := (model(inputs) - targets).square().mean()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return loss.item()


def test_thin_layers_step_as_in_adamw():
    torch.manual_seed(0)
    ours, data = nn.Linear(40, 3), (9 * torch.randn(16, 40), torch.randn(16, 3), 5)
    theirs = copy.deepcopy(ours)
    train(ours, Muon(ours.parameters(), 0.01, 0.1), *data)
    train(theirs, torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.99), 1e-8, 0.1), *data, True)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_step_is_orthogonal_and_of_adamws_size(layout):
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 32, 3).to(memory_format=layout)
    before = conv.weight.detach().clone()
    train(conv, Muon(conv.parameters(), 1.0, 0), torch.randn(9, 8, 9, 9), 0, 1)
    expected = 0.2 * 72**0.5 * literal(conv.weight.grad.flatten(1))
    torch.testing.assert_close((before - conv.weight).flatten(1), expected, atol=1e-3, rtol=0)
