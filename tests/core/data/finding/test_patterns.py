import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qd4v_core.data.finding.patterns import Patterns, fits
from qd4v_core.data.finding.readings import flag_for
from qd4v_core.data.finding.tree import Tree

PATHS = ["a.png", "x/a.png", "x/b_m.PNG", "x/y/c.jpg", "z [1]/a.v2.png", "é/d.tif"]


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def chosen(root, pattern):
    files = Tree(root, patterns=Patterns(pattern)).sides.images
    return {file.path.relative_to(root).as_posix(): file.place.name for file in files}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.png", {"a.png": "a"}),
        ("x", {"x/a.png": "a", "x/b_m.PNG": "b_m", "x/y/c.jpg": "c"}),
        ("./x/y/", {"x/y/c.jpg": "c"}),
        ("x\\y", {"x/y/c.jpg": "c"}),
        ("*/*_m.png", {"x/b_m.PNG": "b"}),
        ("x/b*", {"x/b_m.PNG": "_m"}),
        ("**/a.*", {"a.png": "a", "x/a.png": "a"}),
        ("**/*.{jpg,tif}", {"x/y/c.jpg": "c", "é/d.tif": "d"}),
        ("z [1]", {"z [1]/a.v2.png": "a.v2"}),
        ("e\u0301/?.tif", {"é/d.tif": "d"}),
    ],
)
def test_a_pattern_names_files_and_leaves_part_of_their_names_open(tmp_path, pattern, names):
    touch(tmp_path, PATHS)
    assert chosen(tmp_path, pattern) == names


def test_a_folder_may_lie_outside_the_data(tmp_path):
    touch(tmp_path, ["data/a.jpg", "elsewhere/a.png"])
    for pattern in ("../elsewhere", str(tmp_path / "elsewhere")):
        (mask,) = Tree(tmp_path / "data", patterns=Patterns(masks=pattern)).sides.masks
        assert mask.path.samefile(tmp_path / "elsewhere" / "a.png")


def test_folders_below_a_pattern_keep_their_splits(tmp_path):
    touch(tmp_path, ["shots/train/a.png", "shots/test/b.png"])
    for pattern, splits in (("shots", ["test", "train"]), ("shots/test", [None])):
        files = Tree(tmp_path, patterns=Patterns(pattern)).sides.images
        assert [file.place.split for file in files] == splits


WORDS = st.text("ab1 _'[]é", min_size=1, max_size=3).map(lambda word: f"w{word}x")


@given(st.lists(st.lists(WORDS, min_size=1, max_size=3), min_size=1, max_size=5))
def test_a_printed_flag_names_the_files_that_it_was_made_for(tmp_path_factory, paths):
    root, names = tmp_path_factory.mktemp("files"), {"/".join(x) + ".png" for x in paths}
    touch(root, [*names, "other/one.png", "one.jpg"])
    tree = Tree(root)
    files = [file for file in tree.files(".png") if file.path.name != "one.png"]
    _, pattern = shlex.split(flag_for(tree, "--images", files))
    assert set(chosen(root, pattern)) == names
    assert all(fits(pattern, Path(name)) for name in names)
