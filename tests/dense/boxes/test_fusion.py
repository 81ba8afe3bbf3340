import importlib.metadata
import runpy

import numpy as np
import pytest
import torch
from box_samples import noisy_detections, random_truth
from hypothesis import given
from hypothesis import strategies as st
from samples import DEVICES

from qd4v_dense.boxes.fusion import BoxFusion, fuse_boxes
from qd4v_dense.data.boxes.detections import Detections

# The package's __init__ imports numba, which this module does not use.
_FILE = importlib.metadata.distribution("ensemble-boxes").locate_file(
    "ensemble_boxes/ensemble_boxes_wbf.py"
)
reference = runpy.run_path(str(_FILE))["weighted_boxes_fusion"]

seeds = st.integers(0, 2**32 - 1)


def detectors(seed, count, noise=4.0):
    generator = np.random.default_rng(seed)
    truth = random_truth(generator, 10, classes=2)
    return [noisy_detections(generator, truth, noise) for _ in range(count)]


def three_fields(outputs):
    return zip(*(x[:3] for x in outputs), strict=True)


@pytest.mark.parametrize("device", DEVICES)
@given(seeds, st.integers(1, 5), st.sampled_from([0.31, 0.551, 0.71]), st.booleans())
def test_fusion_agrees_with_the_ensemble_boxes_package(device, seed, count, overlap, equal):
    outputs, weights = detectors(seed, count), [1 if equal else i + 1 for i in range(count)]
    corners, scores, classes = ([x.numpy() for x in field] for field in three_fields(outputs))
    expected = reference([x / 100 for x in corners], scores, classes, weights, overlap)
    moved = [Detections(*(field.to(device) for field in x[:3])) for x in outputs]
    fused = fuse_boxes(moved, torch.tensor(weights, device=device), overlap)[0].ranked().cpu()
    assert fused.scores.tolist() == pytest.approx(expected[1].clip(max=1), abs=1e-5)
    distinct = expected[1] < 1
    assert fused.boxes.numpy()[distinct] == pytest.approx(100 * expected[0][distinct], abs=1e-2)
    assert fused.classes[distinct].tolist() == expected[2][distinct].tolist()


def test_scores_stay_within_one_where_the_package_exceeds_it():
    twice = Detections(torch.tensor([[0, 0, 0.5, 0.5]] * 2), torch.ones(2), torch.zeros(2).long())
    outputs = [twice, twice.select(slice(0))]
    assert reference(*three_fields(outputs), weights=[9, 1])[1].max() > 1
    assert fuse_boxes(outputs, torch.tensor([9, 1]), 0.55)[0].scores.tolist() == [1]


def test_a_detector_with_no_weight_changes_nothing():
    outputs = detectors(0, 3)
    three, _ = fuse_boxes(outputs, torch.tensor([0.3, 0, 0.7]), 0.55)
    two, _ = fuse_boxes(outputs[::2], torch.tensor([0.3, 0.7]), 0.55)
    torch.testing.assert_close(three, two)


def test_nothing_found_fuses_to_nothing_and_the_rest_is_ranked_and_capped():
    fusion, outputs = BoxFusion(2, most=5), detectors(0, 2)
    assert [tuple(x.shape) for x in fusion([x.select(slice(0)) for x in outputs])[:3]] == [
        (0, 4),
        (0,),
        (0,),
    ]
    scores = fusion(outputs).scores.tolist()
    assert (len(scores), scores) == (5, sorted(scores, reverse=True))
