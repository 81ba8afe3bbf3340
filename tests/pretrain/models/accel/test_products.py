from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_pretrain.models.accel.products import product

sides = st.integers(1, 20)


@given(st.lists(st.integers(0, 5), max_size=3), sides, sides, st.sampled_from(range(3)))
def test_a_product_and_its_gradient_are_torchs_own(rows, inner, columns, layout):
    torch.manual_seed(0)
    a, b = torch.randn(*rows, inner, requires_grad=True), torch.randn(inner, columns)
    b = (b, b.T.contiguous().T, torch.cat([b, b], dim=1)[:, :columns])[layout]
    pull = torch.randn(*rows, columns)
    with mock.patch("qd4v_pretrain.models.accel.products._on_intel", lambda: False):
        found, expected = ((x, *torch.autograd.grad(x, a, pull)) for x in (product(a, b), a @ b))
    torch.testing.assert_close(found, expected)
