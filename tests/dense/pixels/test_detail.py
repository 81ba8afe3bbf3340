"""The non-linear head: its fast paths against literal ones, and what it learns."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from qd4v_dense.pixels import detail_head
from qd4v_dense.pixels.calibration import Calibration
from qd4v_dense.pixels.detail_head import PATCH, PATCH_COLUMNS, DetailHead, on_grid, read_patches
from qd4v_dense.pixels.fusion import Fuser, Fusion
from qd4v_dense.pixels.grids import read_locations
from qd4v_dense.pixels.offers import draw_pixels, locations_of

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SHAPES = [(6, 3, 4), (6, 3, 4), (6, 5, 7), (4, 9, 13), (3, 35, 51)]


def head_and_maps(stride, shapes=SHAPES):
    torch.manual_seed(0)
    head = DetailHead([shape[0] for shape in shapes], 4, 8, stride).eval()
    for tensor in head.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 0.5) if tensor.ndim == 1 else tensor.normal_(0, 0.2)
    return head, [torch.randn(2, *shape) for shape in shapes]


def literally(head, maps, size):
    """Every map is enlarged first."""
    *large, image = (F.interpolate(x, size, mode="bilinear") for x in maps)
    if head.patch is None:
        large, hidden = [*large, image], 0
    else:
        hidden = head.patch(F.pad(image, [PATCH // 2] * 4, mode="replicate"))
    for level, x in zip(head.project.levels, large, strict=True):
        hidden = hidden + level(x)
    return head.classify((hidden + head.project.bias[:, None, None]).relu())


@pytest.mark.parametrize(
    ("stride", "shapes", "size"),
    [(1, SHAPES, (35, 51)), (2, SHAPES, (18, 26)), (1, SHAPES[:-1], (9, 13))],
)
def test_bands_and_the_trainable_form_are_both_the_literal_head(stride, shapes, size, monkeypatch):
    monkeypatch.setattr(detail_head, "_BAND_VALUES", 1500)
    head, maps = head_and_maps(stride, shapes)
    expected = literally(head, maps, size)
    torch.testing.assert_close(head(maps), expected, **CLOSE)
    with torch.no_grad():
        torch.testing.assert_close(head(maps), expected, **CLOSE)
        assert 0 < (head(maps, torch.bfloat16) - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_an_assigned_head_is_its_two_layers_on_sampled_features(stride):
    head, maps = head_and_maps(stride)
    width = 22 + PATCH_COLUMNS
    first, last = nn.Linear(width, 8), nn.Linear(8, 4)
    mean, std = torch.randn(width), torch.rand(width) + 0.5
    head.assign(first, last, mean, std)
    padded, grid = on_grid(maps[-1], stride)
    every = torch.arange(grid[0] * grid[1])
    read = [*(read_locations(x[1], every, grid) for x in maps[:-1]), read_patches(padded[1], every)]
    expected = last(first((torch.cat(read, dim=1) - mean) / std).relu())
    torch.testing.assert_close(head(maps)[1].flatten(1).T, expected, **CLOSE)


def test_drawn_pixels_stand_for_all_and_a_thin_rare_class_is_kept_whole():
    mask = torch.zeros(200, 300, dtype=torch.long)
    mask[100:], mask[20:60, 50:52], mask[:10] = 1, 2, 255
    chosen, counts = draw_pixels(mask, 3, 4000, torch.Generator().manual_seed(0))
    assert len(chosen) == pytest.approx(4000, rel=0.05)
    assert torch.equal(counts.argmax(dim=1), mask.flatten()[chosen])
    assert counts.sum(dim=0).tolist() == pytest.approx([26920, 30000, 80], rel=0.06)
    assert (counts[:, 2] > 0).sum() == 80


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 2**16))
def test_any_mask_can_be_drawn_from(height, width, seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.tensor([0, 1, 255])[torch.randint(3, (height, width), generator=generator)]
    chosen, counts = draw_pixels(mask, 2, 10**6, generator)
    assert counts.sum() == len(chosen) == (mask < 2).sum()
    assert torch.equal(locations_of(chosen, (height, width), [height, width]), chosen)
    halved = locations_of(chosen, (height, width), [(height + 1) // 2, (width + 1) // 2])
    assert ((halved // ((width + 1) // 2) * 2 + 0.5 - chosen // width).abs() <= 1.5).all()


def calibrated(price, images, noise=0.15, hide_gain=False):
    """Two heads that are alike but for their noise, of which the first costs nine tenths."""
    torch.manual_seed(0)
    counts = F.one_hot(torch.randint(3, (30000,)), 3).float()
    shared = 2 * counts + torch.randn(30000, 3)
    logits = [shared + noise * torch.randn(30000, 3) for _ in range(2)]
    fuser = Fuser(Fusion(price=price), ["member 0", "baseline"], 3)
    fuser.class_pixels.fill_(1)
    calibration = Calibration(fuser, counts, torch.arange(30000) * images // 30000, 0.25)
    if hide_gain:
        calibration._miou = lambda scores: 70.0
    calibration.apply(logits, lambda branches: sum((9, 1)[i] for i in branches))
    return fuser


def test_a_member_is_pruned_when_it_gains_less_than_its_price_on_enough_images():
    assert min(calibrated(0, 100).branch_weights()) > 0.4
    assert calibrated(0.8, 100).pruned == ["member 0"]
    assert calibrated(0.8, 100).branch_weights() == [0, 1]
    assert calibrated(0.8, 1).pruned == []
    assert calibrated(0.8, 100, noise=1).pruned == []


def test_a_gain_that_the_held_out_miou_happens_to_miss_still_counts():
    assert calibrated(0.8, 100, noise=1, hide_gain=True).pruned == []
