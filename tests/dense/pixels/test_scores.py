import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.reporting.resampling import draws
from qd4v_dense.pixels.scores import coverage_of, resampled_miou, summarise, tally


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


def test_a_resampled_score_is_that_of_the_drawn_images():
    masks = torch.randint(4, (2, 5, 3, 2), generator=torch.Generator().manual_seed(0))
    tallies = torch.stack([tally(guess, truth, 4) for guess, truth in zip(*masks, strict=True)])
    times = draws(5)[:40]
    literal = [
        summarise(tallies.repeat_interleave(torch.tensor(x), 0).sum(0))["mIoU"] for x in times
    ]
    assert resampled_miou(tallies.numpy(), times) == pytest.approx(literal)


def test_strokes_are_scribbles_and_a_whole_mask_in_a_wide_margin_is_not():
    truth = torch.full((40, 40), 255)
    truth[5, 2:30], truth[20:30, 9] = 0, 1
    assert coverage_of(truth, 2) == (1600, 38, 0, 80)
    assert coverage_of(truth, 2).is_scribbled
    truth = torch.full((40, 40), 255)
    truth[:, :12] = (torch.arange(40) // 8 % 2)[:, None]
    assert not coverage_of(truth, 2).is_scribbled
