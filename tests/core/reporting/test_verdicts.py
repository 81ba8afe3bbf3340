import pytest

from qd4v_core.reporting.verdicts import doubt_about, show_confusion


@pytest.mark.parametrize(
    ("images", "interval", "folds", "words"),
    [
        (3, None, None, "Train with --folds 5"),
        (30, [40, 60], None, "Train with --folds 5"),
        (50, None, None, "at least 8 unrelated images"),
        (30, [50, 55], None, None),
        (500, [40, 60], None, None),
        (3, None, {"images": 40}, "rests on 40"),
        (8, [40, 61], {"images": 8}, "More labelled images"),
    ],
)
def test_a_score_from_too_few_images_is_doubted(images, interval, folds, words):
    metrics = {"images": {"report": images}, "intervals": {"fused": interval}}
    said = doubt_about({**metrics, "cross_validation": folds})
    assert said is None if words is None else words in said


def test_of_many_classes_the_confused_ones_are_shown():
    confusion = {(number, number): 6 for number in range(50)} | {(47, 33): 2}
    shown = show_confusion(confusion, [f"c{number}" for number in range(50)])
    row = dict(zip(shown["columns"], dict(shown["rows"])["c47"], strict=True))
    assert (len(row), shown["of"], row["c33"], row["c47"]) == (20, 50, (0.25, False), (0.75, True))
