import numpy as np
import pytest
from published.ade20k import write_ade20k
from published.cityscapes import write_cityscapes
from published.files import write_lines
from samples import write_image, write_values

from qd4v_core.data.finding.tree import Tree
from qd4v_dense.data.masks.known_sets import recognise
from qd4v_tools.check import check


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    root = tmp_path_factory.mktemp("known")
    ids = write_cityscapes(root / "ids", (1, 1, 1))
    train_ids = write_cityscapes(root / "train_ids", (1, 1, 1), train_ids=True)
    for mask in train_ids.masks.values():
        mask.unlink()
    ade20k, bare = write_ade20k(root, (1, 1)), write_ade20k(root / "bare", (1, 1))
    (bare.root / "objectInfo150.txt").unlink()
    trees = {"ids": ids, "train ids": train_ids, "ade20k": ade20k, "bare ade20k": bare}
    return {name: recognise(Tree(tree.root)) for name, tree in trees.items()}


@pytest.mark.parametrize(
    ("name", "values", "fits"),
    [
        ("ids", range(34), True),
        ("ids", {0, 1, 7, 11, 21, 23, 26}, True),
        ("ids", range(3), False),
        ("ids", range(25), False),
        ("ids", {0, 255}, False),
        ("ids", range(0, 256, 8), False),
        ("train ids", {*range(19), 255}, True),
        ("train ids", {0, 2, 8, 10, 13, 255}, True),
        ("train ids", {0, 1, 2, 255}, False),
        ("train ids", {0, 1, 3}, False),
        ("train ids", range(12), False),
        ("train ids", {0, 128, 255}, False),
        ("ade20k", range(4), True),
        ("ade20k", {0, 255}, False),
        ("bare ade20k", range(151), True),
        ("bare ade20k", {0, 1, 4, 6, 20, 83}, True),
        ("bare ade20k", range(4), False),
    ],
)
def test_a_set_fits_its_own_values_and_not_those_of_a_users_classes(known, name, values, fits):
    assert known[name].fits(set(values)) is fits


@pytest.mark.parametrize("listed", [True, False])
def test_check_names_the_classes_of_ade20k_with_or_without_its_list(tmp_path, listed):
    tree = write_ade20k(tmp_path, (3, 1))
    if not listed:
        (tree.root / "objectInfo150.txt").unlink()
    names = check(tree.root, out=tmp_path / "out")["classes"]
    assert len(names) == 150
    assert tuple(names[value - 1] for value in (2, 3, 7, 10, 90, 150)) == tree.shown
    assert (names[7], names[58], names[130]) == ("bed", "screen door", "screen")


def test_the_names_of_ade20k_are_those_of_mmsegmentation(known):
    from mmseg.utils import get_classes

    assert [*known["bare ade20k"].classes.values()] == [x.strip() for x in get_classes("ade20k")]


def test_an_edited_list_of_ade20k_names_the_users_own_classes(tmp_path):
    tree = write_ade20k(tmp_path, (1, 1))
    rows = [
        "Idx\tRatio\tTrain\tVal\tName",
        "1 0.5 3 1 crop; maize",
        "2\t0.5\t3\t1\tweed",
        "3 0 0 0 weed",
    ]
    write_lines(tree.root / "objectInfo150.txt", rows, "\r\n")
    assert recognise(Tree(tree.root)).classes == {1: "crop", 2: "weed", 3: "weed (3)"}


@pytest.mark.parametrize("kind", ["labelIds", "labelTrainIds"])
def test_a_users_own_classes_in_files_named_like_cityscapes_are_read_as_found(tmp_path, kind):
    for seed, split in enumerate(["train"] * 3 + ["val"]):
        stem = f"{split}/site/frame_{seed}"
        write_image(tmp_path / f"data/leftImg8bit/{stem}_leftImg8bit.png", (48, 32), seed)
        values = np.tile(np.arange(3).repeat(16), (32, 1))
        write_values(tmp_path / f"data/gtFine/{stem}_gtFine_{kind}.png", values)
    assert check(tmp_path / "data", out=tmp_path / "out")["classes"] == ["0", "1", "2"]
