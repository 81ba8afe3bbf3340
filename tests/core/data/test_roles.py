import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.data import carving
from qd4v_core.data.roles import Splitter
from qd4v_core.errors import InputError

ROOT = Path("/data")


class Item(NamedTuple):
    image: Path


def items(names, root=ROOT):
    return [Item(root / name) for name in names]


def sides(found, root=ROOT, **settings):
    splitter = Splitter(root, **settings)
    record = splitter.record(splitter.divide({"train": found}))
    return {name: side for side in record._fields[:3] for name in getattr(record, side)}


@given(st.integers(0, 1000), st.randoms(use_true_random=False))
def test_growing_from_120_images_to_130_moves_none(seed, chance):
    names = [f"images/{number}.jpg" for number in chance.sample(range(10**6), 130)]
    before, after = (sides(items(sorted(names[:n])), seed=seed) for n in (120, 130))
    assert before.items() <= after.items()
    assert min(Counter(before.values()).values()) >= 6


def test_shuffled_splits_do_move():
    names = [f"{number}.jpg" for number in range(130)]
    before, after = (sides(items(names[:n]), by="shuffle") for n in (120, 130))
    assert not before.items() <= after.items()


def test_an_images_position_never_changes():
    assert carving.position_of(carving.key_of("city/images/a.jpg"), 0) == 0.3262829657272519


def test_another_format_of_the_same_images_has_the_same_sides():
    voc, yolo = (
        sides(items(pattern.format(i) for i in range(40)))
        for pattern in ("JPEGImages/{}.jpg", "images/train/{}.png")
    )
    assert {Path(x).stem: k for x, k in voc.items()} == {Path(x).stem: k for x, k in yolo.items()}


@given(st.integers(3, 30), st.integers(0, 1000))
def test_a_few_images_fill_every_side_and_most_are_fitted(count, seed):
    sizes = Counter(sides(items(f"{i}/image.png" for i in range(count)), seed=seed).values())
    assert len(sizes) == 3
    assert sizes["fit"] == max(sizes.values())


@given(st.lists(st.integers(0, 5), min_size=3, max_size=30), st.integers(0, 99))
def test_every_class_keeps_an_image_to_fit_on(labels, seed):
    positions = [carving.position_of(str(i), seed) for i in range(len(labels))]
    found = carving.sides_of(positions, 0.4, 2, labels)
    assert {label for label, side in zip(labels, found, strict=True) if not side} == set(labels)


FRAMES = [f"video {v}/p{v}_{frame}.jpg" for v in range(9) for frame in range(1 + v % 4)]


@pytest.mark.parametrize("groups", ["folder", r"p(\d+)_", r"p\d+", "table.csv", None])
def test_groups_stay_together_in_sides_and_in_folds(tmp_path, groups):
    rows = [f"{Path(name).name};{name[:7]}" for name in [*FRAMES, "video 9/not yet labelled.jpg"]]
    table = tmp_path / (groups if groups == "table.csv" else "groups.csv")
    if groups in ("table.csv", None):
        table.write_text("\r\n".join(["file_name;Patient", *rows]), encoding="utf-8-sig")
        groups = groups and str(table)
    found = items(FRAMES, tmp_path)
    pairs = {(name[:7], side) for name, side in sides(found, tmp_path, groups=groups).items()}
    assert (len(pairs), len({side for _, side in pairs})) == (9, 3)
    for fold in Splitter(tmp_path, groups=groups, folds=3).divide({"train": found}).folds:
        videos = [{x.image.parent for x in own} for own in fold.by_role().values()]
        assert sum(map(len, videos)) == 9


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("(", "no regular expression"),
        ("patient", "matches no image's path"),
        ("video", "in 1 groups, too few"),
        ("absent.csv", "does not exist"),
    ],
)
def test_groups_that_cannot_serve_are_refused(groups, message):
    with pytest.raises(InputError, match=message):
        sides(items(FRAMES), groups=groups)


def test_an_image_in_two_groups_is_refused(tmp_path):
    (tmp_path / "groups.csv").write_text("image,group\np0_0.jpg,a\np0_0.jpg,b\n")
    with pytest.raises(InputError, match="in a and again in b"):
        sides(items(FRAMES, tmp_path), tmp_path)


def test_a_group_that_the_datas_own_splits_divide_is_named(caplog):
    Splitter(ROOT, groups="folder").divide(
        {"train": items(FRAMES[:-2]), "test": items(FRAMES[-2:])}
    )
    assert "divide the groups video 7" in caplog.text


@given(st.integers(5, 40), st.integers(2, 5), st.integers(0, 99))
def test_each_image_is_scored_by_one_fold_that_has_not_seen_it(count, folds, seed):
    found = items(f"{i}.jpg" for i in range(count))
    parts = Splitter(ROOT, seed=seed, folds=folds).divide({"train": found[2:], "val": found[:2]})
    assert sorted(parts.out_of_fold) == sorted(parts.fit + parts.held_out) == sorted(found)
    sizes = [len(fold.report) for fold in parts.folds]
    assert (len(sizes), parts.report, max(sizes) - min(sizes) <= 1) == (folds, [], True)
    for fold in parts.folds:
        assert min(len(fold.fit), len(fold.held_out)) > 0
        assert sorted(fold.fit + fold.held_out + fold.report) == sorted(found)


def test_folds_leave_a_test_split_alone():
    found = items(f"{i}.jpg" for i in range(12))
    splitter = Splitter(ROOT, folds=3)
    parts = splitter.divide({"train": found[:9], "test": found[9:]})
    assert (sorted(parts.out_of_fold), parts.report) == (sorted(found[:9]), found[9:])
    written = json.loads(splitter.record(parts).as_json())
    assert (written["format"], written["report"]) == (2, ["9.jpg", "10.jpg", "11.jpg"])
    assert sorted(x for fold in written["folds"] for x in fold) == [f"{i}.jpg" for i in range(9)]


@pytest.mark.parametrize(("folds", "message"), [(1, "2 or more"), (9, "too few for 9 folds")])
def test_folds_that_cannot_be_made_are_refused(folds, message):
    with pytest.raises(InputError, match=message):
        Splitter(ROOT, folds=folds).divide({"train": items(f"{i}.jpg" for i in range(8))})
