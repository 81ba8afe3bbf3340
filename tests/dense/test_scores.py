import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_dense.scores import summarise, tally


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 2, 3, 255])), max_size=40))
def test_scores_are_those_of_counting_pixels_one_by_one(pixels):
    pixels = [*pixels, (0, 0)]
    found = summarise(tally(*torch.tensor(pixels).T, 4))
    scored = [pair for pair in pixels if pair[1] != 255]
    literal = [
        100 * scored.count((c, c)) / sum(c in pair for pair in scored)
        if any(truth == c for _, truth in scored)
        else None
        for c in range(4)
    ]
    present = [iou for iou in literal if iou is not None]
    assert found["IoU"] == pytest.approx(literal)
    assert found["mIoU"] == pytest.approx(sum(present) / len(present))
    assert found["aAcc"] == pytest.approx(100 * sum(a == b for a, b in scored) / len(scored))
