import pytest

from qd4v_pretrain.core.verdicts import as_curve, doubt_about, read_curve, show_confusion


@pytest.mark.parametrize(
    ("images", "interval", "folds", "words"),
    [
        (3, [50, 51], None, "Train with --folds 5"),
        (30, [40, 60], None, "Train with --folds 5"),
        (30, [50, 55], None, None),
        (500, [40, 60], None, None),
        (3, [50, 51], {"images": 40}, "rests on 40"),
        (8, [50, 51], {"images": 8}, "only more labelled images"),
    ],
)
def test_a_score_from_too_few_images_is_doubted(images, interval, folds, words):
    metrics = {"images": {"report": images}, "intervals": {"fused": interval}}
    said = doubt_about({**metrics, "cross_validation": folds})
    assert said is None if words is None else words in said


def test_the_curve_is_read_by_its_gain_for_each_doubling():
    rising, flat = (as_curve({5: 40, 10: 45, 20: last}, "mIoU", 9, "") for last in (46, 40.2))
    assert rising["gain_per_doubling"] == 3
    assert read_curve(rising).startswith("More labels would probably help:")
    assert read_curve(flat).startswith("The curve is flat")
    assert "a little" in read_curve(as_curve({5: 40, 10: 50, 20: 50}, "mIoU", 9, ""))
    assert "reached the top" in read_curve(as_curve({5: 80, 10: 100}, "top1", 9, ""))
    assert as_curve({5: 40, 10: float("nan")}, "mIoU", 9, "") is None


def test_of_many_classes_the_confused_ones_are_shown():
    confusion = {(number, number): 6 for number in range(50)} | {(47, 33): 2}
    shown = show_confusion(confusion, [f"c{number}" for number in range(50)])
    row = dict(zip(shown["columns"], dict(shown["rows"])["c47"], strict=True))
    assert (len(row), shown["of"], row["c33"], row["c47"]) == (20, 50, (0.25, False), (0.75, True))
