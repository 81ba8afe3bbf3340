from qd4v_core.reporting.score_tables import branch_rows, branch_titles, class_rows


def test_only_the_branches_of_one_backbone_are_members_and_a_baseline():
    names = ["member 0", "member 1", "baseline"]
    assert list(branch_titles(names, ["a"] * 3).values()) == names
    assert list(branch_titles(names, ["a", "a@2", "b"]).values()) == ["a", "a@2", "b"]
    assert list(branch_titles(names, "aab").values()) == ["a (branch 0)", "a (branch 1)", "b"]
    assert branch_titles(["baseline"], ["a"]) == {"baseline": "a"}


def test_of_a_thousand_classes_the_worst_that_were_scored_lead():
    each = [None if number % 2 else 100 - number / 10 for number in range(1000)]
    metrics = {
        "task": "classification",
        "classes": [f"c{number}" for number in range(1000)],
        "scores": {"fused": {"each": each, "mean_per_class": 50.1}},
    }
    heading, *rows, mean = class_rows(metrics)
    assert heading == ["the worst 15 of 1000", "accuracy"]
    assert (len(rows), rows[0], rows[1]) == (15, ["c998", "0.2"], ["c996", "0.4"])
    assert mean == ["mean of all", "50.1"]


def test_a_task_with_a_metric_of_its_own_gets_both_tables():
    scores = {"member 0": 40, "baseline": 50, "fused": 60}
    metrics = {
        "task": "counting",
        "metric": "exact",
        "classes": ["dots", "rings"],
        "branches": ["member 0", "baseline"],
        "sources": ["a", "b"],
        "weights": [0.25, 0.75],
        "scores": {name: {"exact": score} for name, score in scores.items()},
    }
    assert class_rows(metrics) == []
    assert branch_rows(metrics) == [
        ["branch", "exact", "weight"],
        ["a", "40.0", "0.25"],
        ["b", "50.0", "0.75"],
        ["fused", "60.0"],
    ]
    metrics["scores"]["fused"]["each"] = [60, None]
    expected = [["class", "exact"], ["dots", "60.0"], ["rings", "n/a"], ["mean", "60.0"]]
    assert class_rows(metrics) == expected
