import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from qd4v_dense.probe import grids
from qd4v_dense.probe.grids import count_labels, read_cells, resize

sides = st.integers(1, 9)


@given(st.integers(1, 2), sides, sides, st.integers(36, 70), st.integers(1, 70))
def test_resizing_by_rows_equals_torchs(batch, height, width, rows, columns):
    torch.manual_seed(0)
    maps = torch.randn(batch, 3, height, width)
    literal = F.interpolate(maps, (rows, columns), mode="bilinear", align_corners=False)
    torch.testing.assert_close(grids._resize_by_rows(maps, (rows, columns)), literal)


@pytest.mark.parametrize(
    ("form", "by_rows"),
    [
        (lambda x: x, True),
        (lambda x: x.requires_grad_(), False),
        (lambda x: x.bfloat16(), False),
        (lambda x: x.contiguous(memory_format=torch.channels_last), False),
    ],
    ids=["plain", "trained", "bfloat16", "channels last"],
)
def test_a_large_upsampling_is_torchs_in_any_form(form, by_rows):
    torch.manual_seed(0)
    maps, size = form(torch.randn(2, 3, 23, 30)), (181, 243)
    assert grids._gains_by_rows(maps, size) == by_rows
    literal = F.interpolate(maps, size, mode="bilinear", align_corners=False)
    torch.testing.assert_close(resize(maps, size), literal, check_stride=True, atol=2e-5, rtol=0)


@given(sides, sides, sides, sides)
def test_reading_cells_equals_upsampling_the_whole_map(height, width, rows, columns):
    torch.manual_seed(0)
    features, cells = torch.randn(3, height, width), torch.randperm(rows * columns)[:7]
    whole = F.interpolate(features[None], (rows, columns), mode="bilinear", align_corners=False)
    literal = whole[0].flatten(1).T[cells]
    torch.testing.assert_close(read_cells(features, cells, (rows, columns)), literal)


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
