import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.probe.tiles import MARGIN, STEP, is_large, masks_by_tile, sliding_windows

SIZES = st.tuples(st.integers(1, 900), st.integers(1, 900))


@given(SIZES, SIZES, st.sampled_from([384, 512]))
def test_tiles_of_a_map_give_the_mask_of_the_whole_map_resized(size, mask_size, side):
    logits = torch.rand(3, *size, generator=torch.Generator().manual_seed(0))

    def segment(window):
        assert all(part.stop - part.start <= side and part.start % STEP == 0 for part in window)
        tile = logits[:, window[0], window[1]].clone()
        if window[1].start:  # a margin is context, and must not reach the mask
            tile[0, :, : MARGIN - 1] = 9
        return [tile, -tile]

    whole = F.interpolate(logits[None], mask_size, mode="bilinear")[0]
    found = masks_by_tile(segment, size, mask_size, side)[0].long()
    # Compared by value, since rounding may settle a near tie either way.
    expected = torch.stack([whole.amax(dim=0), whole.amin(dim=0)])
    torch.testing.assert_close(whole.gather(0, found), expected, atol=1e-3, rtol=0)


@given(SIZES, st.integers(50, 600), st.integers(25, 50))
def test_sliding_windows_cover_the_image_at_one_size(size, crop, stride):
    visits = torch.zeros(size)
    for window in sliding_windows(size, (crop, crop), (stride, stride)):
        visits[window] += 1
        assert visits[window].shape == (min(crop, size[0]), min(crop, size[1]))
    assert visits.min() >= 1


def test_the_published_data_sets_are_scored_whole_and_a_photograph_is_not():
    assert not is_large((1024, 2048), (1024, 2048), 19)
    assert not is_large((512, 2048), (400, 1600), 150)
    assert is_large((4000, 6000), (4000, 6000), 2)
    assert is_large((683, 1024), (4000, 6000), 11)
