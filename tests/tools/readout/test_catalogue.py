"""Each published data set, as a small generated tree in its documented layout."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from samples import write_picture
from scipy.io import savemat
from torchvision import datasets

from qd4v_pretrain.errors import InputError
from qd4v_tools.readout.catalogue import CATALOGUE, _with_sizes
from qd4v_tools.readout.data import SPLITS, Data, Picture
from qd4v_tools.readout.sources import Source

TEN = range(10)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())


def pictures(root, names):
    for name in names:
        write_picture(root / name, (20, 10))


def cifar(root, name):
    batch = {"data": np.zeros((10, 3072), np.uint8), "fine_labels": [0, 1] * 5}
    if name == "cifar10":
        folder, files = (
            "cifar-10-batches-py",
            [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"],
        )
        write(root / folder / "batches.meta", pickle.dumps({"label_names": ["airplane", "cat"]}))
    else:
        folder, files = "cifar-100-python", ["train", "test"]
        write(root / folder / "meta", pickle.dumps({"fine_label_names": ["apple", "bee"]}))
    for file in files:
        write(root / folder / file, pickle.dumps(batch))


def stl10(root, _):
    write(root / "stl10_binary/class_names.txt", ["airplane", "car"])
    for split in ("train", "test"):
        write(root / f"stl10_binary/{split}_X.bin", bytes(10 * 3 * 96 * 96))
        write(root / f"stl10_binary/{split}_y.bin", bytes([1, 2] * 5))


def cars(root, _):
    root /= "stanford_cars"
    pictures(root, [f"cars_{split}/{i}.jpg" for split in ("train", "test") for i in TEN])
    rows = np.array([(i % 2 + 1, f"{i}.jpg") for i in TEN], [("class", "O"), ("fname", "O")])
    (root / "devkit").mkdir()
    for file in ("devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat"):
        savemat(root / file, {"annotations": rows})
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(["van", "coupe"], object)})


def dtd(root, _):
    names = [f"{kind}/{kind}_1.jpg" for kind in ("banded", "dotted")]
    pictures(root / "dtd/dtd/images", names)
    for split in SPLITS:
        write(root / f"dtd/dtd/labels/{split}1.txt", names)


def aircraft(root, _):
    root /= "fgvc-aircraft-2013b/data"
    pictures(root / "images", ["1.jpg", "2.jpg"])
    write(root / "variants.txt", ["DC-3", "Cessna 172"])
    for split in SPLITS:
        write(root / f"images_variant_{split}.txt", ["1 DC-3", "2 Cessna 172"])


def flowers(root, _):
    pictures(root / "flowers-102/jpg", [f"image_{i:05}.jpg" for i in range(1, 7)])
    savemat(root / "flowers-102/imagelabels.mat", {"labels": [1, 77] * 3})
    savemat(root / "flowers-102/setid.mat", {"trnid": [1, 2], "valid": [3, 4], "tstid": [5, 6]})


def faces(root, _):
    for stem in (f"{place}/{i}" for place in ("01_Indoor", "02_Outdoor") for i in range(5)):
        pictures(root, [f"{stem}.png"])
        write(root / f"{stem}.pts", ["version: 1", "n_points: 68", "{", *["6.0 3.0"] * 68, "}"])


def leeds(root, _):
    pictures(root / "images", [f"im{i + 1:04}.jpg" for i in TEN])
    savemat(root / "joints.mat", {"joints": np.tile(np.reshape([5, 2, 0], (3, 1, 1)), (1, 14, 10))})


def celeba(root, _):
    root, names = root / "celeba", [f"{i}.jpg" for i in range(6)]
    pictures(root / "img_align_celeba", names)
    for file in ("list_eval_partition", "identity_CelebA"):
        write(root / f"{file}.txt", [f"{name} {i % 3}" for i, name in enumerate(names)])
    for file in ("bbox", "landmarks_align", "attr"):
        write(root / f"list_{file}_celeba.txt", ["6", "x", *(x + " 5 2" * 5 for x in names)])


def causal(root, _):
    for folder in (root / "trainset", root / "testset"):
        for label in range(7):
            pictures(folder, [f"images_{label}/0000.png"])
            np.save(folder / f"latents_{label}.npy", np.full((1, 10), 0.25))


def animals(root, _):
    pictures(root / "images", [f"{i}.jpg" for i in TEN])
    entries = [{"image_id": i, "bbox": [4, 1, 9, 5], "keypoints": [[5, 2, 1]] * 20} for i in TEN]
    document = {"images": {i: f"{i}.jpg" for i in TEN}, "annotations": entries}
    write(root / "keypoints.json", [json.dumps(document)])


def mpii(root, _):
    def structs(rows):
        return np.array([tuple(row.values()) for row in rows], [(key, "O") for key in rows[0]])

    pictures(root / "images", [f"{i}.jpg" for i in TEN])
    person = {"annopoints": {"point": structs([{"id": j, "x": 5, "y": 2} for j in (0, 9)])}}
    people = [
        *[structs([person])] * 10,
        np.zeros((0, 0)),
        structs([{"annopoints": np.zeros((0, 0))}] * 2),
    ]
    listed = structs([{"image": {"name": f"{i}.jpg"}, "annorect": x} for i, x in enumerate(people)])
    savemat(root / "mpii_human_pose_v1_u12_1.mat", {"RELEASE": {"annolist": listed}})


def cub(root, _):
    names = ["001.Albatross/a.jpg", "002.Auklet/b.jpg"]
    pictures(root / "images", names)
    write(root / "images.txt", [f"{i} {name}" for i, name in enumerate(names, 1)])
    write(root / "train_test_split.txt", ["1 1", "2 0"])


def domainnet(root, name):
    domain = name.partition("-")[2]
    pictures(root, [f"{domain}/axe/1.jpg", f"{domain}/bed/1.jpg"])
    for split in ("train", "test"):
        write(root / f"{domain}_{split}.txt", [f"{domain}/axe/1.jpg 0", f"{domain}/bed/1.jpg 1"])


def imagenet(root, name):
    for index in range(1000):
        (root / f"train/n{index:03}").mkdir(parents=True)
    pictures(root, [f"{split}/n00{i}/{i}.JPEG" for split in ("train", "val") for i in range(4)])
    write(root / "imagenet100.txt", ["n001", "n003"])
    made = [["x", "y"], [[[0], [1]], [[2, 3], [5]]], {0: "ape", 1: "bear"}]
    write(root / f"{name.partition('-')[0]}.json", [json.dumps(made)])


def in_folders(*names):
    return lambda root, _: pictures(root, names)


CALTECH = [
    f"101_ObjectCategories/{x}/{i}.jpg" for x in ("BACKGROUND_Google", "ant") for i in range(31)
]
WNIDS = (in_folders("n001/1.jpg", "n002/1.jpg"), (0, 0, 2), ["n001", "n002"])
# How to write it, its splits' sizes, and its classes or its first picture's first targets.
TREES = {
    "cifar10": (cifar, (45, 5, 10), ["airplane", "cat"]),
    "cifar100": (cifar, (9, 1, 10), ["apple", "bee"]),
    "fc100": (cifar, (0, 0, 10), ["bee"]),
    "stl10": (stl10, (10, 0, 10), ["airplane", "automobile"]),
    "cars": (cars, (8, 2, 10), ["coupe", "van"]),
    "dtd": (dtd, (2, 2, 2), ["banded", "dotted"]),
    "aircraft": (aircraft, (2, 2, 2), ["Cessna 172", "DC-3"]),
    "caltech101": (in_folders(*CALTECH), (50, 10, 2), ["BACKGROUND_Google", "ant"]),
    "flowers102": (flowers, (2, 2, 2), ["001", "077"]),
    "300w": (faces, (3, 3, 4), [0.25, 0.2]),
    "leeds": (leeds, (5, 1, 4), [0.25, 0.2]),
    "celeba": (celeba, (2, 2, 2), [0.25, 0.2]),
    "aloi": (in_folders(*(f"{i}/{i}_r15.png" for i in TEN), "1/1_l1c1.png"), (6, 2, 2), [15]),
    "causal3dident": (causal, (11, 3, 0), [0.25, 0.25]),
    "animal-pose": (animals, (6, 2, 2), [0.25, 0.2]),
    "mpii": (mpii, (6, 2, 2), [0.25, 0.2]),
    "cub": (cub, (1, 0, 1), ["001.Albatross", "002.Auklet"]),
    "plant-disease": (
        in_folders("train/rust/1.jpg", "test/scab/1.jpg"),
        (1, 0, 1),
        ["rust", "scab"],
    ),
    "imagenet": (imagenet, (4, 4, 0), ["n000", "n001", "n002", "n003"]),
    "imagenet100": (imagenet, (2, 2, 0), ["n001", "n003"]),
    **{f"imagenet-{name}": WNIDS for name in ("r", "a", "sketch")},
    **{x: (domainnet, (2, 0, 2), ["axe", "bed"]) for x in CATALOGUE if x.startswith("domainnet")},
    **{name: (imagenet, (2, 2, 0), ["ape", "bear"]) for name in ("living17", "entity30")},
    **{f"{name}-target": (imagenet, (2, 2, 0), ["ape"]) for name in ("living17", "entity30")},
}


@pytest.mark.parametrize("name", CATALOGUE)
def test_it_reads_its_layout_and_says_what_that_is(tmp_path, monkeypatch, name):
    with pytest.raises(InputError, match=f"cannot be read as {name}.*It should hold"):
        Source.parse(f"{name}={tmp_path}").read()
    # Generated files cannot have the real ones' checksums.
    for module in (datasets.cifar, datasets.stl10, datasets.flowers102, datasets.celeba):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    make, sizes, expected = TREES[name]
    make(tmp_path, name)
    data = Source.parse(f"{name}={tmp_path}").read()
    assert tuple(len(data.rows(split)) for split in SPLITS) == sizes
    assert (data.names if data.kind == "classes" else data.targets[0, :2].tolist()) == expected
    assert all(picture.read().mode == "RGB" for picture in data.pictures)


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [("cifar100", 50000, 10000), ("cars", 8144, 8041), ("300w", 600, 0), ("aloi", 72000, 0)],
)
def test_the_distributed_numbers_of_pictures_give_the_published_splits(name, train, test):
    splits = ["train"] * train + ["test"] * test
    data = Data.of_numbers(["x"], ((Picture("", None), 0, split) for split in splits))
    data = replace(data, kind="classes", targets=np.arange(train + test) % 50)
    found = _with_sizes(data, CATALOGUE[name].sizes)
    assert tuple(len(found.rows(split)) for split in SPLITS) == CATALOGUE[name].sizes


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        Source.parse("cifar-10=data")
