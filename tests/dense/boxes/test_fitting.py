import numpy as np
import pytest
import torch
from box_samples import noisy_detections, random_truth

from qd4v_dense.boxes.fitting import HeldOut, fit_fusion
from qd4v_dense.boxes.fusion import BoxFusion
from qd4v_dense.boxes.matching import match
from qd4v_dense.boxes.precision import Ranking


def detector(generator, truth, skill, shift=0.0):
    found = noisy_detections(generator, truth, copies=1)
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


def test_the_fitted_fusion_trusts_the_better_detector_and_wins_on_new_images():
    traits, fitted, plain = [(4, -2.0), (0, 2.0), (0, 2.0)], BoxFusion(3), BoxFusion(3)
    fit_fusion(fitted, images(0, *traits), used=[0, 1, 2])
    assert fitted.weights[0] > fitted.weights[1:].max()
    assert fitted.weights.sum() == pytest.approx(1)
    new = images(1, *traits)
    ours, theirs = (
        Ranking(list(map(f, new.found)), new.truths, 3, "coco") for f in (fitted, plain)
    )
    assert ours.summary()["AP50"] > theirs.summary()["AP50"] + 1


def test_copies_share_the_weight_and_an_unused_detector_has_none():
    data, fusion = images(0, (2,)), BoxFusion(3)
    fit_fusion(fusion, HeldOut([x * 3 for x in data.found], data.truths, 3, "coco"), used=[0, 1])
    assert fusion.weights.tolist() == pytest.approx([0.5, 0.5, 0], abs=1e-4)


def test_detectors_that_find_nothing_are_left_as_they_are():
    data, fusion = images(0, (2,), (2,)), BoxFusion(2)
    nothing = [[x.select(slice(0)) for x in outputs] for outputs in data.found]
    fit_fusion(fusion, HeldOut(nothing, data.truths, 3, "coco"), used=[0, 1])
    torch.testing.assert_close(fusion.state_dict(), BoxFusion(2).state_dict())
