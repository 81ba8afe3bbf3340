import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.pixels.probabilities import Calibrator
from qd4v_dense.pixels.tiles import Tiling, masks_by_tile, sliding_windows

SIZES = st.tuples(st.integers(1, 900), st.integers(1, 900))


@given(SIZES, SIZES, st.sampled_from([384, 512]), st.sampled_from([1, 4]))
def test_tiles_of_a_map_give_the_mask_of_the_whole_map_resized(size, mask_size, side, zoom):
    logits = torch.rand(3, *size, generator=torch.Generator().manual_seed(0))
    tiling, shapes = Tiling(3, zoom, side), set()

    def segment(window):
        tile = logits[:, window[0], window[1]].clone()
        shapes.add(tile.shape[1:])
        if window[1].start:  # a margin is context, and must not reach the mask
            tile[0, :, : tiling.margin - 1] = 9
        if window[0].stop < size[0]:
            tile[0, 1 - tiling.margin :] = 9
        return [-tile, tile]

    whole = F.interpolate(logits[None], mask_size, mode="bilinear")[0]
    found = masks_by_tile(segment, size, mask_size, tiling, Calibrator(), True)
    # Compared by value, since rounding may settle a near tie either way.
    expected = torch.stack([whole.amin(dim=0), whole.amax(dim=0)])
    torch.testing.assert_close(whole.gather(0, found.masks.long()), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.probabilities, whole.softmax(dim=0), atol=1e-3, rtol=0)
    assert len(shapes) == 1
    assert max(shapes.pop()) <= side


@given(SIZES, st.integers(50, 600), st.integers(25, 50))
def test_sliding_windows_cover_the_image_at_one_size(size, crop, stride):
    visits = torch.zeros(size)
    for window in sliding_windows(size, (crop, crop), (stride, stride)):
        visits[window] += 1
        assert visits[window].shape == (min(crop, size[0]), min(crop, size[1]))
    assert visits.min() >= 1


def test_the_published_data_sets_are_scored_whole_and_a_photograph_is_not():
    assert not Tiling(19).cuts((1024, 2048), (1024, 2048))
    assert not Tiling(150).cuts((512, 2048), (400, 1600))
    assert Tiling(2).cuts((4000, 6000), (4000, 6000))
    assert Tiling(11).cuts((683, 1024), (4000, 6000))


@given(st.floats(1, 8), st.integers(2, 255))
def test_a_member_that_enlarges_its_input_never_sees_much_more_than_a_tile(zoom, classes):
    tiling = Tiling(classes, zoom)
    assert tiling.cuts((round(1500 / zoom),) * 2)
    assert 4 * tiling.margin <= tiling.side <= 1600 / zoom
    assert not tiling.cuts((tiling.side, tiling.side))
