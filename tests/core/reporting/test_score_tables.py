from qd4v_core.reporting.score_tables import branch_titles, class_rows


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
