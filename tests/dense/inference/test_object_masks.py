import operator
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from qd4v_core.prediction.results import Legend
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.inference.results import DetectionResult


def squares(count, size):
    """Objects of 10x10 pixels, whose masks fill their boxes."""
    starts = np.random.default_rng(0).integers(0, np.subtract(size, 10), (count, 2))
    boxes = torch.tensor(np.c_[starts, starts + 10]).float()
    masks = torch.full((count, 28, 28), 255, dtype=torch.uint8)
    found = Detections(boxes, torch.ones(count), torch.zeros(count).long(), masks)
    return DetectionResult(Image.new("RGB", size), Legend(["cell"], masks=True), found)


def test_a_crowded_images_masks_are_read_in_the_memory_of_a_few():
    result = squares(300, (1600, 1200))
    tracemalloc.start()
    try:
        masks = result.masks
        assert (masks.shape, masks.dtype, len(masks)) == ((300, 1200, 1600), bool, 300)
        assert masks.sum(axis=(1, 2)).tolist() == [100] * 300
        assert np.sum(masks, axis=0).sum() == masks.sum() == 30000
        for mask, (x0, y0, x1, y1) in zip(masks, result.boxes.astype(int), strict=True):
            assert mask[y0:y1, x0:x1].all()
        assert masks[result.scores > 0].shape == masks.shape
        assert type(masks[:3]) is type(masks[7]) is np.ndarray
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 60e6


def test_the_masks_of_an_ordinary_image_are_an_array():
    assert type(squares(100, (640, 480)).masks) is np.ndarray


@pytest.mark.parametrize(
    "read",
    [
        np.asarray,
        list,
        lambda x: x[-1],
        lambda x: x[2, 3:20],
        lambda x: x[1::2],
        lambda x: x[[4, 0]],
        lambda x: x[np.arange(6) > 3],
        lambda x: x[:, 12, 14],
        lambda x: x[:0, 12],
        lambda x: x[:, [12, 3], [14, 4]],
        lambda x: x[[1, 2], [12, 3], [14, 4]],
        lambda x: x[..., 5],
        lambda x: x[..., 2:9, 5],
        lambda x: x[...],
        lambda x: x[None],
        lambda x: x[:, None],
        lambda x: x.sum(),
        lambda x: x.sum(-1),
        lambda x: x.sum(axis=(0, 2), keepdims=True),
        lambda x: np.any(x, axis=0),
        lambda x: x.any(),
        lambda x: x.astype("uint8"),
        lambda x: ~x & True,
        lambda x: operator.iand(x, np.arange(31) > 9),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_masks_that_are_painted_on_demand_read_as_the_array_does(read, monkeypatch):
    array = squares(6, (31, 24)).masks
    monkeypatch.setattr("qd4v_dense.inference.object_masks.MOST_PIXELS", 0)
    on_demand = squares(6, (31, 24)).masks
    assert type(on_demand) is not np.ndarray
    np.testing.assert_array_equal(np.asarray(read(on_demand)), np.asarray(read(array)), strict=True)
