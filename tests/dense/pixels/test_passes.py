import pytest
import seg_samples  # noqa: F401
import torch

from qd4v_dense.pixels.offers import by_tile, whole_grid
from qd4v_dense.pixels.tiles import Tiling


def test_a_large_image_is_sampled_tile_by_tile_with_its_classes_counts():
    mask = torch.zeros(500, 900, dtype=torch.long)
    mask[100:130, 200:700], mask[:, 850:] = 1, 255
    inputs, sides = mask.float()[None, None], []

    def view(inputs, mask, wanted):
        sides.extend(mask.shape)
        return [whole_grid([inputs], mask.shape, mask, 2)]

    generator = torch.Generator().manual_seed(0)
    ((counts, read),) = by_tile(view, inputs, mask, Tiling(2, forced=384), [4000], generator)
    assert max(sides) <= 384
    assert len(counts) < 4400
    assert counts.sum(dim=0).tolist() == pytest.approx([410_000, 15_000], rel=0.1)
    assert torch.equal(read(torch.arange(len(counts)))[0][:, 0].long(), counts.argmax(dim=1))
