import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.pixels.grids import count_labels, read_locations

sides = st.integers(1, 9)


@given(sides, sides, sides, sides)
def test_reading_cells_equals_upsampling_the_whole_map(height, width, rows, columns):
    torch.manual_seed(0)
    features, cells = torch.randn(3, height, width), torch.randperm(rows * columns)[:7]
    whole = F.interpolate(features[None], (rows, columns), mode="bilinear", align_corners=False)
    literal = whole[0].flatten(1).T[cells]
    torch.testing.assert_close(read_locations(features, cells, (rows, columns)), literal)


@given(sides, sides, st.integers(1, 4))
def test_label_counts_are_area_pooled_labels_without_the_ignored(height, width, stride):
    torch.manual_seed(0)
    mask = torch.randint(4, (height * stride, width * stride))
    planes = torch.stack([mask == value for value in range(3)]).float()
    literal = F.avg_pool2d(planes, stride, divisor_override=1).flatten(1).T
    assert torch.equal(count_labels(mask.masked_fill(mask == 3, 255), (height, width), 3), literal)


@given(sides, sides, sides, sides)
def test_every_pixel_is_counted_once_at_any_size(height, width, rows, columns):
    mask = torch.ones(height, width, dtype=torch.long)
    assert count_labels(mask, (rows, columns), 2).sum(dim=0).tolist() == [0, height * width]
