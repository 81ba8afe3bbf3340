import pytest
from samples import write_picture

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.folders import read_folder


def tree(root, *names):
    for name in names:
        write_picture(root / name)
    return root


def test_a_split_that_lacks_classes_keeps_their_numbers(tmp_path):
    tree(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "val/c/1.jpg")
    folder = read_folder(tmp_path, 3)
    assert (folder.train.labels, folder.report.labels) == ([0, 1, 2], [2])
    assert folder.report_split == "val"


def test_a_class_list_gives_the_order(tmp_path):
    tree(tmp_path, "train/a/1.jpg", "train/big cat/1.jpg")
    (tmp_path / "classes.txt").write_text("z zebra\nbig cat\na ant\n")
    assert read_folder(tmp_path, 3).train.labels == [2, 1]


@pytest.mark.parametrize(
    ("names", "why"),
    [
        (["1.jpg", "2.jpg"], "not in a class folder"),
        (["a/1.jpg", "b/1.jpg", "c/1.jpg"], "3 classes and the backbone has 2"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/z/1.jpg"], "not one of the classes"),
    ],
)
def test_labels_that_do_not_fit_the_backbone_are_dropped_with_a_reason(tmp_path, names, why):
    folder = read_folder(tree(tmp_path, *names), 2)
    assert folder.train.labels is None
    assert why in folder.why_unlabelled


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_a_segmentation_sets_masks_and_test_pictures_are_not_trained_on(tmp_path, layout):
    for kind in ("images", "masks"):
        for split in ("train", "test"):
            tree(tmp_path / layout.format(kind=kind, split=split), "1.png", "2.png")
    found = {path.parent for path in read_folder(tmp_path, 2).train.paths}
    assert found == {tmp_path / layout.format(kind="images", split="train")}


def test_a_folder_with_no_pictures_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds 0 pictures"):
        read_folder(tmp_path, 2)
