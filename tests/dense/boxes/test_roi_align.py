import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from qd4v_dense.boxes.roi_align import roi_align


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 1, 2]), st.booleans(), st.integers(1, 20))
def test_values_and_gradients_are_torchvisions(seed, samples, aligned, height):
    torch.manual_seed(seed)
    maps = torch.randn(2, 3, height, 13, requires_grad=True)
    starts = torch.rand(9, 2) * 70 - 15
    rois = torch.cat([torch.randint(2, (9, 1)), starts, starts + torch.rand(9, 2) ** 2 * 60], 1)
    rois[0, 3:] = rois[0, 1:3]
    ours, theirs = (
        f(maps, rois, (3, 4), 0.25, samples, aligned) for f in (roi_align, ops.roi_align)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    pull = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(x, maps, pull) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
