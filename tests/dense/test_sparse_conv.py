import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.sparse_conv import sparse_conv


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.1, 1]), st.integers(1, 6))
def test_values_and_gradients_are_the_plain_convolutions(seed, share, height):
    torch.manual_seed(seed)
    shapes = ((2, 3, height, 5), (4, 3, 3, 3), (4,))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ours, theirs = sparse_conv(*inputs), F.conv2d(*inputs, padding=1).relu()
    pull = torch.randn_like(theirs) * (torch.rand_like(theirs) < share)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, pull) for x in (ours, theirs)))
