from dataclasses import replace

import numpy as np
import pytest
import torch
from box_samples import as_coco, noisy_detections, pycocotools_scores, random_truth
from detectron2.data import MetadataCatalog
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.structures import Boxes, Instances
from hypothesis import given, settings
from hypothesis import strategies as st

from qd4v_core.reporting.resampling import Resampler, draws
from qd4v_dense.boxes.matching import RULES
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.boxes.scores import BoxScores
from qd4v_dense.data.boxes.data import check_boxes, read_boxes
from qd4v_dense.data.boxes.detections import Detections
from qd4v_tools.scenes import write_voc_scenes

NAMES = ["ball", "house", "tree"]


def scene(seed, images=6, **flags):
    generator = np.random.default_rng(seed)
    truths = [
        random_truth(generator, index % 7 + 3 * bool(index), **flags) for index in range(images)
    ]
    found = [noisy_detections(generator, truth) for truth in truths]
    found[0] = noisy_detections(generator, truths[1])  # in the image that shows nothing
    return found, truths


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.2]))
def test_the_coco_rule_agrees_with_pycocotools(seed, crowd):
    found, truths = scene(seed, crowd=crowd)
    results = [
        {"image_id": i, "category_id": n + 1, "score": s, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for i, each in enumerate(found)
        for (x0, y0, x1, y1), s, n in zip(*(field.tolist() for field in each[:3]), strict=True)
    ]
    expected = pycocotools_scores(as_coco(truths, [*NAMES, "absent"]), results)
    assert Ranking(found, truths, 4, "coco").means() == pytest.approx(expected, abs=1e-6)


def test_the_voc_rule_agrees_with_detectron2(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "bool", np.bool_, raising=False)  # some NumPy versions lack it
    write_voc_scenes(tmp_path, {"test": 30}, (128, 96))
    for path in sorted((tmp_path / "Annotations").iterdir())[::2]:
        path.write_text(path.read_text().replace("<difficult>0", "<difficult>1", 2))
    truths = check_boxes(read_boxes(tmp_path).splits, NAMES).truths["test"]
    generator = np.random.default_rng(0)
    # Detectron2 rounds scores to three places, and leaves the order of ties to chance.
    scores = iter(generator.permutation(1000) / 1000)
    found = [noisy_detections(generator, truth, 1.0) for truth in truths]
    found = [x._replace(scores=torch.tensor([next(scores) for _ in x.scores])) for x in found]

    known = {"dirname": str(tmp_path), "split": "test", "year": 2007, "thing_classes": NAMES}
    MetadataCatalog.get(str(tmp_path)).set(**known)
    evaluator = PascalVOCDetectionEvaluator(str(tmp_path))
    evaluator.reset()
    for truth, (corners, values, classes, *_) in zip(truths, found, strict=True):
        fields = {"pred_boxes": Boxes(corners.clone()), "scores": values, "pred_classes": classes}
        outputs = [{"instances": Instances((96, 128), **fields)}]
        evaluator.process([{"image_id": truth.image.stem}], outputs)
    expected = list(evaluator.evaluate()["bbox"].values())
    assert 10 < expected[0] < 90
    assert Ranking(found, truths, 3, "voc07").means() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_a_difficult_box_is_neither_wanted_nor_held_against_a_detector(rule):
    corners = np.array([[0.0, 0, 10, 10], [50, 50, 70, 70]])
    truth = random_truth(np.random.default_rng(0), 2, classes=1)
    truth = replace(truth, boxes=corners, difficult=np.array([True, False]))
    both = Detections(torch.tensor(corners), torch.tensor([0.9, 0.8]), torch.zeros(2).long())
    for found, score in [(both, 100), (both.select(slice(1, 2)), 100), (both.select(slice(1)), 0)]:
        assert Ranking([found], [truth], 1, rule).means().tolist() == [score] * 3


@pytest.mark.parametrize("rule", RULES)
def test_counting_an_image_twice_is_the_same_as_listing_it_twice(rule):
    (found, truths), times = scene(1, difficult=0.2), np.array([2, 0, 1, 3, 0, 1])
    picks = np.repeat(range(6), times)
    literal = Ranking([found[i] for i in picks], [truths[i] for i in picks], 3, rule)
    assert Ranking(found, truths, 3, rule).means(times) == pytest.approx(literal.means())


def test_an_interval_holds_the_score_and_the_gain_is_paired():
    found, truths = scene(2, images=20)
    scores = BoxScores({"baseline": found, "fused": found}, truths, list("abcd"), "coco", ())
    resampler = Resampler(range(20))
    fused, baseline = (scores.resampled(x, resampler.times)["AP"] for x in ("fused", "baseline"))
    low, high = scores.interval(resampler, fused, "AP")
    assert low < scores.by_branch["fused"]["AP"] < high
    assert resampler.of_difference(fused - baseline) is None  # as no draw has any gain
    assert (scores.by_branch["fused"]["by_class"]["AP"][3], scores.absent) == (None, ["d"])


def test_repeated_draws_score_as_if_each_were_scored():
    found, truths = scene(2, images=3)
    times = draws(3)[:60]
    literal = [Ranking(found, truths, 4, "coco").means(row)[0] for row in times]
    scores = BoxScores({"fused": found}, truths, list("abcd"), "coco", ())
    np.testing.assert_allclose(scores.resampled("fused", times)["AP"], literal)


def test_the_threshold_lies_in_the_gap_between_right_and_wrong_boxes():
    truth = random_truth(np.random.default_rng(0), 1, classes=1)
    corners = torch.tensor(truth.boxes).repeat(2, 1)
    found = Detections(corners, torch.tensor([0.999, 0.001]), torch.zeros(2).long())
    for own in (found, found.select(slice(1))):
        assert Ranking([own], [truth], 1, "coco").best_threshold() == pytest.approx(0.5, abs=0.01)
