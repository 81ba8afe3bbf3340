"""What outlines do to boxes, scores and masks, and the rule that held-out images choose."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_iou

from qd4v_dense.boxes.geometry import nms_by_group, paired_iou
from qd4v_dense.boxes.masks import paste
from qd4v_dense.boxes.outlines import SIDE, Rule, boxes_around, frames_of, refined, resampled
from qd4v_dense.boxes.refiner_fitting import fit_rule
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.boxes.run_lengths import Bitmap

SEEDS = st.integers(0, 999)
SIZE = (400, 100)


def random_boxes(count):
    starts = 50 * torch.rand(count, 2)
    return torch.cat([starts, starts + 5 + 40 * torch.rand(count, 2)], dim=1)


def cells_of(boxes):
    """The centres of each box's columns, and of its rows."""
    steps = (torch.arange(SIDE) + 0.5) / SIDE
    return (boxes[:, i, None] + steps * (boxes[:, i + 2] - boxes[:, i])[:, None] for i in (0, 1))


def outlined(found, objects, qualities=None):
    """Each object is a rectangle, whose logits rise by 4 for each pixel inside it."""
    xs, ys = cells_of(frames_of(found.boxes))
    across = (xs - objects[:, :1]).minimum(objects[:, 2:3] - xs)
    down = (ys - objects[:, 1:2]).minimum(objects[:, 3:] - ys)
    qualities = torch.full_like(found.scores, 0.9) if qualities is None else qualities
    return found._replace(
        outlines=4 * across[:, None].minimum(down[..., None]), qualities=qualities
    )


@given(SEEDS, st.integers(0, 30))
def test_the_geometry_is_torchvisions(seed, count):
    torch.manual_seed(seed)
    a, b, scores = random_boxes(count), random_boxes(count), torch.rand(count)
    torch.testing.assert_close(paired_iou(a, b), box_iou(a, b).diagonal())
    groups = torch.randint(3, (count,))
    assert nms_by_group(a, scores, groups, 0.3).equal(batched_nms(a, scores, groups, 0.3))


@given(SEEDS, st.integers(1, 30), st.integers(1, 30))
def test_resampling_is_grid_samples_inside_and_constant_outside(seed, height, width):
    torch.manual_seed(seed)
    values, over, onto = torch.randn(4, height, width), random_boxes(4), random_boxes(4)
    xs, ys = cells_of(onto)
    places = torch.stack(torch.broadcast_tensors(xs[:, None], ys[..., None]), dim=3)
    grid = 2 * (places - over[:, None, None, :2]) / (over[:, 2:] - over[:, :2])[:, None, None] - 1
    inside = F.grid_sample(values[:, None], grid, padding_mode="border", align_corners=False)[:, 0]
    expected = torch.where((grid.abs() <= 1).all(dim=3), inside, -7)
    torch.testing.assert_close(resampled(values, over, onto, -7), expected, atol=1e-3, rtol=0)


@given(SEEDS, st.sampled_from([0, -2, 1]))
def test_the_box_around_an_outline_is_right_to_a_fraction_of_a_cell(seed, level):
    torch.manual_seed(seed)
    boxes = random_boxes(5) + torch.tensor([0, 0, 10, 10])
    objects = boxes + torch.rand(5, 4) * 2 - 1
    found = outlined(Detections(boxes, torch.rand(5), torch.zeros(5)), objects)
    expected = objects + level / 4 * torch.tensor([1, 1, -1, -1])
    around = boxes_around(found.outlines, frames_of(boxes), level)
    torch.testing.assert_close(around, expected, atol=0.5, rtol=0)


def test_boxes_move_by_the_weight_unless_they_were_not_asked_for_or_disagree():
    boxes = torch.tensor([[10.0, 10, 50, 50]]) + torch.arange(3)[:, None] * 100
    objects = boxes + torch.tensor([[4.0, 4, 0, 0], [4, 4, 0, 0], [30, 30, 0, 0]])
    scores = torch.tensor([0.9, 0.8, 0.7])
    found = outlined(Detections(boxes, scores, torch.zeros(3)), objects, torch.tensor([1, -1, 0.5]))
    found.outlines[1] = -30
    unchanged = refined(found, Rule())
    torch.testing.assert_close(unchanged[:2], found[:2])
    assert unchanged[3:] == (None,) * 4
    moved = refined(found, Rule(box_weight=0.75, trust=2, usual=0.75))
    shifts = torch.tensor([[3.0, 3, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    torch.testing.assert_close(moved.boxes, boxes + shifts, atol=0.2, rtol=0)
    torch.testing.assert_close(moved.scores.logit(), scores.logit() + torch.tensor([0.5, 0, -0.5]))


def test_boxes_of_one_class_that_move_onto_one_object_become_one():
    boxes = torch.tensor([[10.0, 10, 44, 44], [16, 16, 50, 50], [16, 16, 50, 50]])
    found = Detections(boxes, torch.tensor([0.6, 0.9, 0.5]), torch.tensor([0, 0, 1]))
    found = outlined(found, torch.tensor([[12.0, 12, 48, 48]] * 3))
    assert refined(found, Rule(box_weight=1)).scores.tolist() == pytest.approx([0.9, 0.5])


def test_a_heads_mask_stays_where_it_lies_as_its_box_moves():
    masks = torch.zeros(1, 28, 28, dtype=torch.uint8)
    masks[:, 7:21, 7:14] = 255
    found = Detections(torch.tensor([[10.0, 10, 66, 66]]), torch.ones(1), torch.zeros(1), masks)
    found = outlined(found, torch.tensor([[16.0, 20, 60, 70]]))
    heads, sams = (paste(refined(found, Rule(1, 0, x)), SIZE)[0] for x in (0, 1))
    assert (heads.corners, heads.area) == (paste(found, SIZE)[0].corners, pytest.approx(392, abs=4))
    assert sams.area == pytest.approx(44 * 50, rel=0.02)


def held_out(label_error, seed=0):
    """Twenty images whose boxes are found roughly, and outlined exactly."""
    torch.manual_seed(seed)
    objects = torch.tensor([[20.0, 20, 70, 70]]) + torch.arange(4)[:, None] * torch.tensor(
        [90, 0] * 2
    )
    found, truths, no = [], [], np.zeros(4, bool)
    for _ in range(20):
        labels = objects + label_error * torch.tensor([-1, -1, 1, 1])
        truths.append(
            GroundTruth(Path("-"), SIZE, labels.double().numpy(), np.zeros(4, int), no, no)
        )
        boxes = labels + 2 * torch.randn(4, 4)
        found.append(outlined(Detections(boxes, torch.rand(4), torch.zeros(4).long()), objects))
    return found, truths


def test_tight_labels_give_the_outlines_weight_and_loose_ones_give_them_none():
    rule, record = fit_rule(*held_out(0), 1, "coco")
    assert rule.box_weight >= 0.75
    assert record["after"]["box"] > 99 > 90 > record["before"]["box"]
    rule, record = fit_rule(*held_out(9), 1, "coco")
    assert not rule.has_weight
    assert record["after"] == record["before"] and "threshold" not in record


def test_outlines_may_have_weight_in_the_masks_alone():
    found, truths = held_out(9)
    bitmaps = [Bitmap.of(np.ones((50, 50), bool), 20 + 90 * i, 20) for i in range(4)]
    truths = [replace(truth, masks=bitmaps) for truth in truths]
    found = [own._replace(masks=torch.full((4, 28, 28), 200, dtype=torch.uint8)) for own in found]
    rule, record = fit_rule(found, truths, 1, "coco")
    assert rule.box_weight == 0 < rule.mask_weight
    assert record["after"]["mask"] > record["before"]["mask"] + 50


def test_images_in_which_nothing_was_found_give_no_weight():
    found, truths = held_out(0)
    assert not fit_rule([own.select(slice(0)) for own in found], truths, 1, "coco")[0].has_weight
