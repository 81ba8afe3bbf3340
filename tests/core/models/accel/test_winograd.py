import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from qd4v_core.models.accel.winograd import WinogradConv, use_winograd, winograd_conv


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 3), st.integers(0, 99))
def test_values_and_gradients_are_the_plain_convolutions(height, width, batch, seed):
    torch.manual_seed(seed)
    inputs = [torch.randn(s, requires_grad=True) for s in ((batch, 5, height, width), (4, 5, 3, 3))]
    pull = torch.randn(batch, 4, height, width)
    found, expected = (
        (y, *torch.autograd.grad(y, inputs, pull))
        for y in (winograd_conv(*inputs), F.conv2d(*inputs, padding=1))
    )
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


def test_only_plain_deep_convolutions_are_replaced_and_they_keep_their_weights():
    options = [{}, {"stride": 2}, {"groups": 2}, {"dilation": 2}]
    plain = nn.Sequential(*(nn.Conv2d(256, 256, 3, padding=1, **each) for each in options))
    fast, inputs = use_winograd(copy.deepcopy(plain)), torch.randn(12, 256, 7, 7)
    assert [isinstance(layer, WinogradConv) for layer in fast] == [True, False, False, False]
    assert fast.state_dict().keys() == plain.state_dict().keys()
    assert not torch.equal(fast[0](inputs), plain[0](inputs))
    torch.testing.assert_close(fast[0](inputs), plain[0](inputs), atol=1e-4, rtol=1e-4)
