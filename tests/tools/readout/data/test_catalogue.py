"""Each published data set, as a small generated tree in each layout that people have it in."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from published import classification as classes
from published import regression
from published.files import write_unread
from torchvision import datasets

from qd4v_core.errors import InputError
from qd4v_tools.readout.data.catalogue import CATALOGUE, _with_sizes
from qd4v_tools.readout.data.dataset import SPLITS, Data, ImageRef
from qd4v_tools.readout.data.sources import Source

BREEDS = ("living17", "living17-target", "entity30", "entity30-target")
DOMAINS = [name.partition("-")[2] for name in CATALOGUE if name.startswith("domainnet-")]
# By the set's name, and then its form where it has several.
TREES = {
    "cifar10": classes.write_cifar10,
    "cifar100": classes.write_cifar100,
    "fc100": classes.write_fc100,
    "stl10": classes.write_stl10,
    **{
        f"cars {x}": partial(classes.write_cars, form=x) for x in ("splits", "nested", "one folder")
    },
    "dtd": classes.write_dtd,
    "dtd torchvision": partial(classes.write_dtd, torchvision=True),
    "aircraft": classes.write_aircraft,
    "caltech101": classes.write_caltech101,
    "caltech101 torchvision": partial(classes.write_caltech101, torchvision=True),
    "flowers102": classes.write_flowers102,
    "flowers102 torchvision": partial(classes.write_flowers102, torchvision=True),
    "cub": classes.write_cub,
    "plant-disease": classes.write_plant_disease,
    **{f"domainnet-{x}": partial(classes.write_domainnet, domain=x) for x in DOMAINS},
    "domainnet-real sentry": partial(classes.write_domainnet, domain="real", lists="sentry"),
    **{
        f"{name} {form}": partial(classes.write_imagenet_part, name=name, form=form)
        for name in ("imagenet", "imagenet100")
        for form in ("archives", "sorted", "kaggle")
    },
    **{name: partial(classes.write_imagenet_part, name=name) for name in BREEDS},
    **{
        f"imagenet-{x}": partial(classes.write_imagenet_shift, kind=x) for x in ("r", "a", "sketch")
    },
    "300w": regression.write_300w,
    "leeds": regression.write_leeds,
    **{
        f"celeba {form}": partial(regression.write_celeba, form=form)
        for form in ("drive", "torchvision", "kaggle")
    },
    "aloi both": regression.write_aloi,
    "aloi illumination": partial(regression.write_aloi, collections=["illumination"]),
    "aloi viewpoint": partial(
        regression.write_aloi, collections=["viewpoint"], truth_of="viewpoint"
    ),
    "aloi-viewpoint": partial(regression.write_aloi, truth_of="viewpoint"),
    "causal3dident": regression.write_causal3dident,
    "animal-pose": regression.write_animal_pose,
    "mpii": regression.write_mpii,
    "mpii together": partial(regression.write_mpii, together=True),
}


@pytest.fixture(autouse=True)
def no_checksums(monkeypatch):
    """Generated files cannot have the real ones'."""
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)


def read(name, folder):
    return Source.parse(f"{name}={folder}").read()


def key_of(image, labels):
    numbers = labels if isinstance(labels, str) else str(np.round(labels, 3).ravel().tolist())
    return image.tobytes() if isinstance(image, np.ndarray) else image, numbers


def rows_of(data):
    """Each row's split, by its image and labels. Keypoints are in pixels of the whole image."""
    rows = {}
    for image, labels, split in zip(data.images, data.targets, data.splits, strict=True):
        if data.kind == "keypoints":
            labels = labels.reshape(-1, 2) * image.read().size + (image.box or [0, 0])[:2]
        rows[key_of(image.source, data.names[labels] if data.kind == "classes" else labels)] = split
    assert len(rows) == len(data.images)
    return rows


def assert_reads(data, truth):
    found = rows_of(data)
    distributed = {split for _, _, split in truth.rows}
    expected = {
        key_of(image, labels if isinstance(labels, str) else np.array(labels, float)): split
        for image, labels, split in truth.rows
    }
    assert found.keys() == expected.keys()
    for key, split in expected.items():
        carved = split is None or (split == "train" and found[key] not in distributed)
        assert found[key] == split or carved


def test_every_set_has_a_tree():
    assert {tree.split()[0] for tree in TREES} == set(CATALOGUE)


@pytest.mark.parametrize("tree", TREES)
def test_it_is_read_from_the_folder_that_it_unpacks_into_and_from_the_one_above(tmp_path, tree):
    truth = TREES[tree](tmp_path / "downloads")
    for folder in (truth.root, truth.root.parent):
        data = read(tree.split()[0], folder)
        assert_reads(data, truth)
    assert data.images[0].read().mode == "RGB"


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_folder_without_it_is_told_what_to_hold_and_to_unpack(tmp_path, name):
    write_unread(tmp_path / "data", ["download.tar.gz"])
    with pytest.raises(InputError, match=f"as {name}: .*It should hold.*Unpack download.tar.gz"):
        read(name, tmp_path / "data")


@pytest.mark.parametrize(
    ("tree", "part"),
    [("mpii", "mpii_human_pose_v1_u12_2"), ("flowers102", "jpg"), ("domainnet-real", "real")],
)
def test_a_set_of_several_downloads_is_read_from_what_one_unpacks_into(tmp_path, tree, part):
    truth = TREES[tree](tmp_path.resolve())
    assert_reads(read(tree, truth.root / part), truth)


def test_sets_that_share_a_folder_are_each_found_in_it(tmp_path):
    trees = ["cifar100", "dtd", "cub", "mpii", "animal-pose", "imagenet-a", "imagenet-r", "leeds"]
    truths = {tree: TREES[tree](tmp_path) for tree in trees}
    for tree, truth in truths.items():
        assert_reads(read(tree, tmp_path), truth)
    with pytest.raises(InputError, match="as imagenet-sketch"):
        read("imagenet-sketch", tmp_path)


@pytest.mark.parametrize("tree", ["dtd", "aloi both"])
def test_two_copies_are_named_and_neither_is_chosen(tmp_path, tree):
    shutil.copytree(TREES[tree](tmp_path).root, tmp_path / "copy")
    with pytest.raises(InputError, match=r"it has both .*copy.* so pass a deeper folder"):
        read(tree.split()[0], tmp_path)


def test_the_images_that_mpii_names_and_lacks_are_skipped_and_counted(tmp_path, caplog):
    truth = regression.write_mpii(tmp_path, together=True)
    assert_reads(read("mpii", truth.root), truth)
    assert "Skipped 2 of the 10 images" in caplog.text
    assert all(str(path) in caplog.text for path in truth.absent)


@pytest.mark.parametrize(
    "tree",
    [
        *("cars splits", "dtd torchvision", "aircraft", "flowers102", "cub", "domainnet-real"),
        *("300w", "celeba drive", "causal3dident", "animal-pose"),
    ],
)
def test_an_absent_image_is_skipped_and_counted_but_absent_images_are_refused(
    tmp_path, caplog, tree
):
    truth, name = TREES[tree](tmp_path), tree.split()[0]
    gone = truth.rows[0][0]
    gone.unlink()
    truth.rows = [row for row in truth.rows if row[0] != gone]
    assert_reads(read(name, truth.root), truth)
    assert "Skipped 1 of the" in caplog.text
    for image in {image for image, _, _ in truth.rows[1:]}:
        image.unlink()
    with pytest.raises(InputError, match="images are absent, such as"):
        read(name, truth.root)


def test_300w_is_cut_to_a_square_around_the_face(tmp_path):
    truth = regression.write_300w(tmp_path)
    data = read("300w", truth.root)
    for image, points, (_, pixels, _) in zip(data.images, data.targets, truth.rows, strict=True):
        side = np.ceil(1.5 * np.ptp(pixels, axis=0).max())
        assert image.read().size == (side, side)
        middle = (points.reshape(-1, 2).min(axis=0) + points.reshape(-1, 2).max(axis=0)) / 2
        assert middle == pytest.approx([0.5, 0.5], abs=1 / side)
    assert data.units == pytest.approx(1.5, abs=0.06)


def test_aloi_has_the_light_and_the_camera_as_targets_at_the_published_proportions(tmp_path):
    data = read("aloi", regression.write_aloi(tmp_path).root)
    assert data.names == ["light", "camera"]
    assert Counter(data.splits) == {"train": 28, "val": 10, "test": 10}


@pytest.mark.parametrize("tree", ["mpii together", "animal-pose"])
def test_the_objects_of_one_image_are_in_one_split(tmp_path, tree):
    truth = TREES[tree](tmp_path)
    for path in truth.absent:
        shutil.copy(truth.rows[0][0], path)
    data = read(tree.split()[0], truth.root)
    placed = {(x.source, split) for x, split in zip(data.images, data.splits, strict=True)}
    assert len(placed) == len({image for image, _ in placed}) < len(data.images)
    assert set(data.splits) == set(SPLITS)


def test_caltech101_trains_on_25_of_each_class_and_chooses_on_5(tmp_path):
    data = read("caltech101", classes.write_caltech101(tmp_path).root)
    counts = [np.bincount(data.targets[data.rows(split)]).tolist() for split in SPLITS]
    assert counts == [[25, 25], [5, 5], [1, 1]]


def test_a_flat_val_with_no_devkit_is_left_out_with_the_remedy(tmp_path, caplog):
    truth = classes.write_imagenet_part(tmp_path, "imagenet")
    shutil.rmtree(truth.root / "ILSVRC2012_devkit_t12")
    assert Counter(read("imagenet", truth.root).splits) == {"train": 8}
    assert "Left out 4 images" in caplog.text
    assert "Unpack ILSVRC2012_devkit_t12" in caplog.text


@pytest.mark.parametrize(
    ("tree", "part", "cause"),
    [
        ("cars splits", "cars_test_annos_withlabels.mat", "has no cars_test_annos_withlabels"),
        ("leeds", "images", "those in visualized/ have the joints drawn on"),
        ("300w", "02_Outdoor", "has no 02_Outdoor"),
    ],
)
def test_a_download_that_lacks_a_part_is_refused_by_that_part(tmp_path, tree, part, cause):
    truth = TREES[tree](tmp_path / "data")
    (truth.root / part).rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=cause):
        read(tree.split()[0], truth.root)


def test_cifar_files_without_the_published_checksums_are_not_unpickled(tmp_path, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(InputError, match="corrupted"):
        read("cifar10", classes.write_cifar10(tmp_path).root)


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [("cifar100", 50000, 10000), ("cars", 8144, 8041), ("300w", 600, 0), ("aloi", 72000, 0)],
)
def test_the_distributed_numbers_of_images_give_the_published_splits(name, train, test):
    splits = ["train"] * train + ["test"] * test
    data = Data.of_numbers(["x"], ((ImageRef("", None), 0, split) for split in splits))
    data = replace(data, kind="classes", targets=np.arange(train + test) % 50)
    found = _with_sizes(data, CATALOGUE[name].sizes)
    assert tuple(len(found.rows(split)) for split in SPLITS) == CATALOGUE[name].sizes


@pytest.mark.parametrize(("name", "objects"), [("mpii", 28883), ("animal-pose", 6117)])
def test_whole_images_of_several_objects_still_give_the_published_splits(name, objects):
    images = np.random.default_rng(0).integers(0, objects, objects)
    data = Data.of_numbers(["x"], ((ImageRef("", str(image)), 0, "train") for image in images))
    found = _with_sizes(replace(data, kind="keypoints"), CATALOGUE[name].sizes)
    assert tuple(len(found.rows(split)) for split in SPLITS) == CATALOGUE[name].sizes


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        Source.parse("cifar-10=data")
