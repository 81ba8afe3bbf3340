import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_dense.boxes.tiles import Tiling
from qd4v_dense.data.boxes.detections import Detections

SIDES = st.integers(130, 1500)


def what_is_in(tile, boxes):
    """A perfect detector, which is as sure of a piece of an object as of a whole one."""
    start, end = torch.tensor(tile.box).view(2, 2).repeat(1, 2).float()
    pieces = boxes.clamp(start, end) - start
    points = (boxes[:, None, :2] - start[:2]).repeat(1, 1, 2)[..., :3]
    found = Detections(pieces, torch.ones(len(boxes)), torch.arange(len(boxes)), None, points)
    return found.select((pieces[:, 2:] > pieces[:, :2]).all(dim=1))


@given(st.integers(0, 999), SIDES, SIDES)
def test_every_object_of_any_size_is_found_once_and_whole(seed, width, height):
    generator, size, tiling = np.random.default_rng(seed), (width, height), Tiling(128)
    sides = np.minimum(size, np.exp(generator.uniform(1, 7, (40, 1))) * generator.uniform(1, 2, 2))
    starts = generator.random((40, 2)) * (size - sides)
    boxes, tiles = torch.tensor(np.c_[starts, starts + sides]).float(), tiling.tiles(size)
    merged = tiling.merge([what_is_in(tile, boxes) for tile in tiles], tiles, size)
    merged = merged.select(merged.classes.argsort())
    torch.testing.assert_close(merged.boxes, boxes, atol=1e-3, rtol=0)
    torch.testing.assert_close(merged.keypoints[:, 0, :2], boxes[:, :2], atol=1e-3, rtol=0)


@given(SIDES, SIDES, st.floats(0.3, 2))
def test_no_tile_is_seen_larger_than_the_finest(width, height, zoom):
    tiles = Tiling(128, zoom).tiles((width, height))
    assert max(max(tile.seen_at) for tile in tiles) == round(128 * zoom)
    assert tiles[-1].box == (0, 0, width, height)
