import pytest
from samples import write_image

from qd4v_core.errors import InputError
from qd4v_pretrain.data.folders import read_folder


def tree(root, *names):
    for name in names:
        write_image(root / name)
    return root


def test_a_split_that_lacks_classes_keeps_their_numbers(tmp_path):
    tree(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "train/c/1.jpg", "val/c/1.jpg", "val/c/2.jpg")
    folder = read_folder(tmp_path, 3)
    assert (folder.train.labels, folder.report.labels) == ([0, 1, 2], [2, 2])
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
        (
            ["train/a/1.jpg", "train/b/1.jpg", "val/z/1.jpg", "val/z/2.jpg"],
            "not one of the classes",
        ),
    ],
)
def test_labels_that_do_not_fit_the_backbone_are_dropped_with_a_reason(tmp_path, names, why):
    folder = read_folder(tree(tmp_path, *names), 2)
    assert folder.report.labels is None
    assert why in folder.why_unlabelled


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_a_segmentation_sets_masks_and_test_images_are_not_trained_on(tmp_path, layout):
    for kind in ("images", "masks"):
        for split in ("train", "test"):
            tree(tmp_path / layout.format(kind=kind, split=split), "1.png", "2.png")
    found = {path.parent for path in read_folder(tmp_path, 2).train.paths}
    assert found == {tmp_path / layout.format(kind="images", split="train")}


def test_a_folder_with_no_images_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds 0 images"):
        read_folder(tmp_path, 2)


def test_part_of_imagenet_keeps_imagenets_numbers(tmp_path):
    tree(tmp_path, "n01443537/1.jpg", "n15075141/1.jpg")
    assert read_folder(tmp_path, 1000).train.labels == [1, 999]
    assert read_folder(tmp_path, 2).train.labels == [0, 1]


def test_unlabelled_test_images_do_not_cost_a_labelled_folder_its_labels(tmp_path):
    tree(tmp_path, *(f"{s}/{c}/1.jpg" for s in ("train", "val") for c in "ab"), "test/1.jpg")
    folder = read_folder(tmp_path, 2)
    assert (folder.report_split, folder.report.labels) == ("val", [0, 1])


def test_a_subset_of_classes_is_listed_or_else_evenly_spaced(tmp_path, caplog):
    tree(tmp_path, *(f"{split}/{name}/1.jpg" for split in ("train", "val") for name in "abcd"))
    listed = tmp_path / "subset.txt"
    listed.write_text("d\nb\n")
    assert read_folder(tmp_path, 2, classes=2, class_list=listed).classes == ["b", "d"]
    folder = read_folder(tmp_path, 2, classes=2)
    assert [path.parent.name for path in folder.report.paths] == ["a", "c"]
    assert "evenly spaced" in caplog.text
    with pytest.raises(InputError, match="has 4 classes, and the setting classes is 5"):
        read_folder(tmp_path, 2, classes=5)
    listed.write_text("d\nx\n")
    with pytest.raises(InputError, match="such as x"):
        read_folder(tmp_path, 2, class_list=listed)
