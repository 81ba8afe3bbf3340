from dataclasses import replace

import numpy as np
import pytest
import torch
from box_samples import noisy_detections, random_truth
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from spoiling import OF_BOXES, OF_MASKS

from qd4v_core.pipeline.ranking import NOTHING
from qd4v_dense.boxes import faults as boxes
from qd4v_dense.boxes.matching import match
from qd4v_dense.boxes.mistakes import count_confusion, judge
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.pixels import faults as masks
from qd4v_dense.pixels.scores import points_lost, summarise, tally

NAMES = ["land", "road", "water"]
REASONS = {"shifted": "shifted", "mirrored": "mirrored", "missing": "missing", "loose": "loose"}


def blobs(chance):
    """A generated mask, and a prediction whose edges are a little off."""
    fields = ndimage.gaussian_filter(chance.normal(size=(2, 3, 48, 64)), (0, 0, 4, 4))
    truth, found = (
        x.argmax(axis=0).astype(np.uint8) for x in (fields[0], fields[0] + fields[1] / 5)
    )
    return masks.Compared(truth, found, np.full_like(truth, 200))


@pytest.mark.parametrize("way", OF_MASKS)
def test_a_spoilt_mask_comes_first_with_its_reason(way):
    chance = np.random.default_rng(0)
    each = [blobs(chance) for _ in range(12)]
    each[5] = each[5]._replace(truth=OF_MASKS[way](each[5].truth, each[0].truth, chance))
    each[7] = each[7]._replace(truth=np.full_like(each[7].truth, 255))
    found = masks.find_faults(each, NAMES)
    assert np.argmax([x.score for x in found]) == 5
    assert {"swapped": "swapped", **REASONS}.get(way, "") in found[5].reason
    assert [i for i, x in enumerate(found) if x.reason != NOTHING] == [5]


def test_a_shift_is_named_by_its_direction():
    each = [blobs(np.random.default_rng(seed)) for seed in range(8)]
    each[0] = each[0]._replace(truth=ndimage.shift(each[0].truth, (0, 8), order=0, mode="nearest"))
    assert "shifted, 12% too far right" in masks.find_faults(each, NAMES)[0].reason


def in_a_row(chance, count=8):
    """Boxes as YOLO's rows, which do not touch."""
    places = chance.permutation(25)[:count]
    centres = (np.c_[places % 5, places // 5] + chance.uniform(0.4, 0.6, (count, 2))) / 5
    return np.c_[chance.integers(3, size=count), centres, chance.uniform(0.09, 0.12, (count, 2))]


def as_truth(rows, chance):
    corners = 100 * np.c_[rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]
    return replace(random_truth(chance, len(rows)), boxes=corners, classes=rows[:, 0].astype(int))


@pytest.mark.parametrize("way", OF_BOXES)
def test_spoilt_boxes_come_first_with_their_reason(way):
    chance = np.random.default_rng(0)
    each = [in_a_row(chance) for _ in range(19)] + [in_a_row(chance, 0)]
    found = [
        Detections(
            torch.tensor(x.boxes + chance.normal(0, 0.4, x.boxes.shape)).float(),
            torch.tensor(chance.uniform(0.6, 1, len(x.boxes))).float(),
            torch.tensor(x.classes),
        )
        for x in (as_truth(rows, chance) for rows in each)
    ]
    each[5] = OF_BOXES[way](each[5], each[0], chance)
    faults = boxes.find_faults(found, [as_truth(rows, chance) for rows in each], NAMES)
    assert np.argmax([x.finding.score for x in faults]) == 5
    assert {x.finding.reason for x in faults[:5] + faults[6:]} == {NOTHING}
    assert {"swapped": "class looks wrong", **REASONS}.get(way, "") in faults[5].finding.reason
    assert len(faults[5].labelled) + len(faults[5].predicted) > 0


@given(st.integers(0, 10**6), st.integers(0, 8), st.floats(0, 1))
def test_the_right_boxes_are_those_that_ap_counts_and_every_box_is_in_the_matrix(
    seed, count, least
):
    chance = np.random.default_rng(seed)
    found = noisy_detections(chance, truth := random_truth(chance, count))
    judged, kept = judge(found, truth, least), found.scores.numpy() >= least
    assert judged.right.sum() == match(found, truth, "coco").tp[kept, 0].sum()
    cells = count_confusion([judged], [found], [truth], 3).items()
    assert sum(n for (labelled, _), n in cells if labelled < 3) == count
    assert sum(n for (_, detected), n in cells if detected < 3) == kept.sum()


def test_an_images_cost_is_what_mending_it_would_gain():
    each = [[torch.tensor(x) for x in blobs(np.random.default_rng(i))[:2]] for i in range(4)]
    tallies = torch.stack([tally(found, truth, 3) for truth, found in each])
    for index, lost in enumerate(points_lost(tallies.numpy())):
        mended = tallies.clone()
        mended[index] = tally(each[index][0], each[index][0], 3)
        before, after = (summarise(x.sum(dim=0))["mIoU"] for x in (tallies, mended))
        assert lost == pytest.approx(after - before)
