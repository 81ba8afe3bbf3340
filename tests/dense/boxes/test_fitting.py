from pathlib import Path

import numpy as np
import pytest
import torch
from box_samples import noisy_detections, random_truth

from qd4v_dense.boxes.fitting import HeldOut, fit_fusion
from qd4v_dense.boxes.fusion import BoxFusion
from qd4v_dense.boxes.matching import match
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth


def detector(generator, truth, skill, shift=0.0, noise=2.0):
    found = noisy_detections(generator, truth, noise, copies=1)
    tp = torch.from_numpy(match(found, truth, "coco").tp[:, 0]).float()
    return found._replace(scores=torch.sigmoid(skill * (tp - 0.5) + 4 * found.scores - 2 + shift))


def images(seed, *detectors):
    generator = np.random.default_rng(seed)
    truths = [random_truth(generator) for _ in range(60)]
    found = [[detector(generator, truth, *traits) for traits in detectors] for truth in truths]
    return HeldOut(found, truths, 3, "coco")


def test_calibration_undoes_overconfidence():
    data, fusion = images(0, (2, 3.0), (2, -3.0)), BoxFusion(2)
    fit_fusion(fusion, data, used=[0, 1])
    for found in zip(*map(fusion.calibrated, data.found), strict=True):
        ranking = Ranking(found, data.truths, 3, "coco")
        assert ranking.scores.mean() == pytest.approx(ranking.tp[:, 0].mean(), abs=0.02)


def fused_ap(fusion, data):
    return Ranking(list(map(fusion, data.found)), data.truths, 3, "coco").summary()["AP"]


def test_the_fitted_fusion_trusts_the_better_detector_and_wins_on_new_images():
    traits, fitted, plain = [(4, -2.0, 1.0), (0, 2.0), (0, 2.0)], BoxFusion(3), BoxFusion(3)
    fit_fusion(fitted, images(0, *traits), used=[0, 1, 2])
    assert fitted.weights[0] > fitted.weights[1:].max()
    assert fitted.weights.sum() == pytest.approx(1)
    new = images(1, *traits)
    assert fused_ap(fitted, new) > fused_ap(plain, new) + 1


def finding_everything(seed, *errors):
    """Detectors that differ only in how far off their corners are, as a fraction of a side."""
    generator = np.random.default_rng(seed)
    truths = [random_truth(generator, count=1) for _ in range(80)]

    def found(truth, error):
        sides = np.tile(truth.boxes[:, 2:] - truth.boxes[:, :2], 2)
        boxes = truth.boxes + sides * generator.uniform(-error, error, (1, 4))
        return Detections(
            torch.tensor(boxes).float(), torch.ones(1) / 2, torch.tensor(truth.classes)
        )

    return HeldOut([[found(x, error) for error in errors] for x in truths], truths, 3, "coco")


def test_of_detectors_that_find_every_object_the_one_with_tight_boxes_is_trusted():
    fusion = BoxFusion(3)
    fit = fit_fusion(fusion, finding_everything(0, 0.1, 0.01, 0.1), used=[0, 1, 2])
    assert fused_ap(fusion, finding_everything(1, 0.1, 0.01, 0.1)) > 99
    assert fit["subsets"][0]["branches"] == [1]


def test_what_only_one_detector_finds_scores_low_if_that_is_always_wrong():
    def found(truth, place):
        boxes = np.r_[truth.boxes, [[place, 200, place + 10, 210]]]
        classes = torch.tensor(truth.classes).repeat(2)
        return Detections(torch.tensor(boxes).float(), torch.ones(2) / 2, classes)

    truths, fusion = finding_everything(0).truths, BoxFusion(2)
    data = HeldOut([[found(x, 0), found(x, 50)] for x in truths], truths, 3, "coco")
    fit_fusion(fusion, data, used=[0, 1])
    assert fusion(data.found[0]).scores.tolist() == pytest.approx([1, 0, 0], abs=0.1)


def unevenly_sure(seed):
    """Each box is right with the chance `s ** 3` in class 0, and `s ** 0.5` in the rare class 1."""
    generator = np.random.default_rng(seed)
    starts = 20.0 * np.c_[np.arange(20), np.zeros(20)]
    boxes, classes = np.c_[starts, starts + 10], np.repeat([0, 1], [17, 3])
    found, truths = [], []
    for scores in generator.uniform(0.02, 0.98, (100, 20)):
        right = generator.random(20) < scores ** np.where(classes, 0.5, 3)
        neither = np.zeros((2, right.sum()), bool)
        truths.append(GroundTruth(Path("-"), (400, 10), boxes[right], classes[right], *neither))
        own = Detections(*(torch.tensor(x).float() for x in (boxes, scores)), torch.tensor(classes))
        found.append([own, own])
    return HeldOut(found, truths, 2, "coco")


def test_a_fused_score_is_the_chance_of_being_right_in_each_class_which_keeps_its_order():
    fusion, new = BoxFusion(2, classes=2), unevenly_sure(1)
    fit_fusion(fusion, unevenly_sure(0), used=[0, 1])
    ranking = new.ranking(list(map(fusion, new.found)))
    for rows in ranking.rows:
        for half in np.array_split(rows, 2):
            right = ranking.tp[half, 0].mean()
            assert ranking.scores[half].mean() == pytest.approx(right, abs=0.07)
    alone = new.ranking([own[0] for own in new.found])
    assert ranking.summary()["by_class"] == alone.summary()["by_class"]


def test_copies_share_the_weight_and_an_unused_detector_has_none():
    data, fusion = images(0, (2,)), BoxFusion(3)
    fit_fusion(fusion, HeldOut([x * 3 for x in data.found], data.truths, 3, "coco"), used=[0, 1])
    assert fusion.weights.tolist() == pytest.approx([0.5, 0.5, 0], abs=1e-4)


def test_detectors_that_find_nothing_are_left_as_they_are():
    data, fusion = images(0, (2,), (2,)), BoxFusion(2)
    nothing = [[x.select(slice(0)) for x in outputs] for outputs in data.found]
    fit_fusion(fusion, HeldOut(nothing, data.truths, 3, "coco"), used=[0, 1])
    torch.testing.assert_close(fusion.state_dict(), BoxFusion(2).state_dict())
