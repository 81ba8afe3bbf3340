import shutil

import pytest

from qd4v_core.errors import InputError
from qd4v_dense.data.masks.layouts import Layout


def tree(root, splits, images="images/{split}", masks="masks/{split}", count=10):
    for split in splits:
        for pattern, ending in ((images, "JPG"), (masks, "png")):
            folder = root / pattern.format(split=split)
            folder.mkdir(parents=True, exist_ok=True)
            for index in range(count):
                (folder / f"{split} {index}.v2.{ending}").touch()
    return Layout(str(root))


def origins(pairs):
    return {pair.image.name.split()[0] for pair in pairs}


@pytest.mark.parametrize(
    ("splits", "held_out", "report", "name"),
    [
        (["train", "val", "test"], "val", "test", "test"),
        (["train", "val"], "train", "val", "val"),
        (["train", "test"], "train", "test", "test"),
        (["train"], "train", "train", "part of train"),
    ],
)
def test_the_reported_images_are_never_among_those_fitted_on(
    tmp_path, splits, held_out, report, name
):
    parts = tree(tmp_path, splits).read().parts()
    assert [origins(part) for part in (parts.fit, parts.held_out, parts.report)] == [
        {"train"},
        {held_out},
        {report},
    ]
    assert parts.report_split == name
    everything = parts.fit + parts.held_out + parts.report
    assert len(everything) == len(set(everything)) == 10 * len(splits)


def test_a_split_with_no_masks_is_left_out_aloud(tmp_path, caplog):
    layout = tree(tmp_path, ["train", "val", "test"])
    shutil.rmtree(tmp_path / "masks" / "test")
    assert layout.read().parts().report_split == "val"
    assert "Left out 10 images that have no mask" in caplog.text


def test_folders_and_suffixes_can_be_named(tmp_path):
    tree(tmp_path, ["a", "b"], "x/{split}", "y/{split}")
    names = {"train": "a", "test": "b"}
    layout = Layout(str(tmp_path), "auto", "x/{split}", "y/{split}", "2", "2", split_names=names)
    assert {k: origins(x) for k, x in layout.read().splits.items()} == {
        "train": {"a"},
        "test": {"b"},
    }


def test_the_held_out_part_follows_the_seed(tmp_path):
    tree(tmp_path, ["train", "val"], count=40)
    first, again, other = (Layout(str(tmp_path), seed=s).read().parts().held_out for s in (0, 0, 1))
    assert first == again != other


def test_a_split_can_be_left_unseen(tmp_path):
    tree(tmp_path, ["train", "val", "test"])
    assert Layout(str(tmp_path), splits=["train", "val"]).read().parts().report_split == "val"


def test_every_unpaired_file_is_named(tmp_path):
    layout = tree(tmp_path, ["train"])
    (tmp_path / "masks/train/train 1.v2.png").rename(tmp_path / "masks/train/stray.png")
    (tmp_path / "images/train/train 2.v2.png").touch()
    with pytest.raises(InputError, match=r"(?s)same name.*train 1\.v2\.JPG: no mask.*stray\.png"):
        layout.read().parts()


def test_another_layout_is_told_what_is_expected(tmp_path):
    with pytest.raises(InputError, match="images/ beside masks/"):
        Layout(str(tmp_path)).read().parts()


def test_a_registered_data_set_takes_no_patterns(tmp_path):
    with pytest.raises(InputError, match="lists its own files"):
        Layout(str(tmp_path), masks="drawn", registered={"train": [{"type": "Mine"}]})


def test_too_few_images_are_refused(tmp_path):
    with pytest.raises(InputError, match="at least 3"):
        tree(tmp_path, ["train"], count=2).read().parts()
