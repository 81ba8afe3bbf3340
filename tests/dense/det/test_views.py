"""Masks and keypoints follow their image through every view."""

import numpy as np
import pytest
import torch
from darts import CLASSES, KEYPOINTS
from detectron2.structures import BitMasks
from samples import ROOT

from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.det.data.schedule import Late, View, ViewSchedule
from qd4v_dense.det.data.views import ViewReader
from qd4v_dense.det.task.settings import read_config

POSED = {"QD4V.DATA.KEYPOINTS": KEYPOINTS, "QD4V.DATA.KEYPOINT_PAIRS": [KEYPOINTS[1:]]}


@pytest.fixture(scope="module")
def truths(darts):
    splits = read_boxes(darts, keypoints=True).splits
    return check_boxes(splits, list(CLASSES), masks=True, keypoints=KEYPOINTS).truths["train"]


def schedule_of(truths, options):
    return ViewSchedule(read_config(ROOT / "configs/folder_det.yaml", POSED | options), truths)


def coloured(entry, number):
    red, _, blue = entry["image"].float()
    return (red - blue if number == 0 else blue - red) > 90


@pytest.mark.parametrize("pose", range(8))
def test_labels_stay_on_their_objects_and_left_stays_left(truths, pose):
    schedule = schedule_of(truths, {"QD4V.ROTATE": True})
    across, down, turned = schedule.poses[pose]
    entry = ViewReader(schedule.cfg, schedule)[View(1, 150, across, down, (2, 4, 92, 56), turned)]
    own = entry["instances"]
    drawn = torch.stack([coloured(entry, number) for number in own.gt_classes])
    boxes = own.gt_boxes.tensor + torch.tensor([5.0, -3, 4, -6])
    ours, theirs = (x.crop_and_resize(boxes, 28) for x in (own.gt_masks, BitMasks(drawn)))
    assert (ours & theirs).sum() > 0.85 * (ours | theirs).sum()
    tip, left, right = torch.view_as_complex(own.gt_keypoints.tensor[..., :2].contiguous()).T
    assert (((left - tip) / (right - tip)).angle() > 0).all()
    for mask, centre in zip(drawn, ((tip + left + right) / 3).tolist(), strict=True):
        assert mask.nonzero().float().mean(0).tolist() == pytest.approx(
            [centre.imag, centre.real], abs=2.5
        )


def test_an_images_views_differ_and_recur_in_turn(truths):
    schedule = schedule_of(truths, {"QD4V.ROTATE": True, "QD4V.VIEWS": 8})
    shown = [view for iteration in range(32) for view in schedule.views(iteration)]
    assert len({(x.image, x.mirrored, x.upside_down, x.transposed) for x in shown}) == 64
    assert set(schedule.views(32)) < set(shown)


@pytest.mark.parametrize("views", [0, 2])
def test_late_images_join_at_their_iteration_and_are_then_shown_twice_as_often(truths, views):
    early = schedule_of(truths[:6], {"QD4V.VIEWS": views})
    schedule = ViewSchedule(early.cfg, truths[:6], Late(truths[6:], 7))
    assert all(schedule.views(iteration) == early.views(iteration) for iteration in range(7))
    shown = [view for iteration in range(7, 12) for view in schedule.views(iteration)]
    assert np.bincount([view.image for view in shown]).tolist() == [1] * 6 + [2] * 2
    assert not views or len(set(shown)) == len(shown)


def test_a_late_images_first_view_is_the_one_that_is_predicted(truths):
    cfg = schedule_of(truths, {"QD4V.VIEWS": 2}).cfg
    schedule = ViewSchedule(cfg, truths[:2], Late(truths[2:], 7))
    for index in range(2, 8):
        first, second = schedule.views_of(index)
        assert first == View(index, cfg.INPUT.MIN_SIZE_TEST) and second.mirrored


def test_a_keypoint_that_a_tile_cuts_off_is_not_labelled(truths):
    schedule = schedule_of(truths, {})
    middle = int(truths[0].boxes[0, ::2].mean())
    view = View(0, 64, crop=(0, 0, middle, 64), tile=True)
    own = ViewReader(schedule.cfg, schedule)[view]["instances"]
    assert own.gt_keypoints.tensor[..., 2].tolist() == [[0, 2, 2]]


def test_most_tiles_hold_an_object_whole(truths):
    schedule = schedule_of(truths, {"QD4V.TILES.SIDE": 16, "QD4V.VIEWS": 10})
    views, whole = [view for index in range(8) for view in schedule.views_of(index)], 0
    for view in views:
        boxes, (start, sides) = truths[view.image].boxes, np.reshape(view.crop, (2, 2))
        whole += ((boxes[:, :2] >= start) & (boxes[:, 2:] <= start + sides + 1)).all(axis=1).any()
    assert 0.7 * len(views) < whole < len(views)
