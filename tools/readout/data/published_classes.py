"""Readers of the published classification sets. `catalogue.py` says which set takes which."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qd4v_core.data.decoding.texts import read_lines
from qd4v_core.data.finding.words import SPLITS
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.downloads import find, locate, present
from qd4v_tools.readout.data.folders import in_classes
from qd4v_tools.readout.data.matlab import read_mat

# FC100's test classes are four of CIFAR-100's superclasses.
_FC100 = (
    *("beaver", "dolphin", "otter", "seal", "whale"),
    *("bee", "beetle", "butterfly", "caterpillar", "cockroach"),
    *("fox", "porcupine", "possum", "raccoon", "skunk"),
    *("baby", "boy", "girl", "man", "woman"),
)
# Those of the lists in data/DomainNet/txt of virajprabhu/SENTRY.
_DOMAINNET = (
    *("airplane", "ambulance", "apple", "backpack", "banana", "bathtub", "bear", "bed", "bee"),
    *("bicycle", "bird", "book", "bridge", "bus", "butterfly", "cake", "calculator", "camera"),
    *("car", "cat", "chair", "clock", "cow", "dog", "dolphin", "donut", "drums", "duck"),
    *("elephant", "fence", "fork", "horse", "house", "rabbit", "scissors", "sheep", "strawberry"),
    *("table", "telephone", "truck"),
)


def cifar(root: Path, classes: int) -> Data:
    """Through torchvision, which unpickles only files with the published checksums."""
    from torchvision import datasets

    kind = datasets.CIFAR10 if classes == 10 else datasets.CIFAR100
    meta = kind.meta["filename"]
    folder = locate(root, f"{kind.base_folder}/{meta}", meta).parent
    anywhere = type(kind.__name__, (kind,), {"base_folder": "."})
    rows = []
    for split in ("train", "test"):
        own = anywhere(str(folder), train=split == "train")
        rows += _in_memory(own.data, [own.classes[label] for label in own.targets], split)
    return Data.of_classes(rows)


def fc100(root: Path) -> Data:
    """Its classes' images of both splits, as a test split."""
    data = cifar(root, 100)
    pairs = zip(data.images, (data.names[label] for label in data.targets), strict=True)
    return Data.of_classes((image, name, "test") for image, name in pairs if name in _FC100)


def stl10(root: Path) -> Data:
    """Its ``car`` takes CIFAR-10's name, since it is scored by heads that were fitted there."""
    folder = locate(root, "train_X.bin").parent
    rows = []
    names = ["automobile" if x == "car" else x for x in read_lines(folder / "class_names.txt")]
    for split in ("train", "test"):
        labels, values = (np.fromfile(folder / f"{split}_{x}.bin", np.uint8) for x in "yX")
        if len(values) != len(labels) * 3 * 96 * 96:
            raise ValueError(f"{split}_X.bin or {split}_y.bin is cut off")
        images = values.reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)  # stored column by column
        rows += _in_memory(images, [names[label - 1] for label in labels.tolist()], split)
    return Data.of_classes(rows)


def _in_memory(
    images: Iterable[np.ndarray], names: Sequence[str], split: str
) -> list[tuple[ImageRef, str, str]]:
    pairs = enumerate(zip(images, names, strict=True))
    return [(ImageRef(f"{split} {index}", image), name, split) for index, (image, name) in pairs]


def _of_files(rows: Iterable[tuple[Path, str, str]]) -> Data:
    return Data.of_classes(present((ImageRef.of(path), name, split) for path, name, split in rows))


def cars(root: Path) -> Data:
    """It is distributed in two forms: with a folder for each split, or all in ``car_ims``."""
    if (train := find(root, "cars_train_annos.mat")) is None:
        return _cars_in_one_folder(root)
    names = read_mat(locate(root, "cars_meta.mat", near=train), "class_names")
    test = locate(root, "cars_test_annos_withlabels*.mat", near=train)
    rows = []
    for split, path in (("train", train), ("test", test)):
        folder = locate(root, f"cars_{split}", near=train)
        entries = read_mat(path, "annotations")
        rows += [(folder / x["fname"], names[int(x["class"]) - 1], split) for x in entries]
    return _of_files(rows)


def _cars_in_one_folder(root: Path) -> Data:
    path = locate(root, "cars_train_annos.mat", "cars_annos.mat")
    folder = locate(root, "car_ims", near=path)
    names = read_mat(path, "class_names")
    return _of_files(
        (
            folder / Path(x["relative_im_path"]).name,
            names[int(x["class"]) - 1],
            "test" if x["test"] else "train",
        )
        for x in read_mat(path, "annotations")
    )


def dtd(root: Path) -> Data:
    """The first of its ten splits."""
    labels = locate(root, "labels/train1.txt").parent
    return _of_files(
        (labels.parent / "images" / line, line.split("/")[0], split)
        for split in SPLITS
        for line in read_lines(labels / f"{split}1.txt")
    )


def aircraft(root: Path) -> Data:
    """By variant, the finest of its three levels."""
    folder = locate(root, "images_variant_train.txt").parent
    rows = []
    for split in SPLITS:
        lines = (x.split(maxsplit=1) for x in read_lines(folder / f"images_variant_{split}.txt"))
        rows += [(folder / "images" / f"{stem}.jpg", name, split) for stem, name in lines]
    return _of_files(rows)


def caltech101(root: Path) -> Data:
    """25 images of each class train and 5 are val. The published sizes include the background."""
    data = Data.of_classes(in_classes(locate(root, "101_ObjectCategories"), "test"))
    splits = data.splits.copy()
    chance = np.random.default_rng(0)
    for label in range(len(data.names)):
        rows = chance.permutation(np.flatnonzero(data.targets == label))
        splits[rows[:25]], splits[rows[25:30]] = "train", "val"
    return replace(data, splits=splits)


def flowers102(root: Path) -> Data:
    """It comes with numbers for its classes, and no names."""
    path = locate(root, "setid.mat")
    labels = read_mat(locate(root, "imagelabels.mat", near=path), "labels").tolist()
    folder = locate(root, "jpg", near=path)
    return _of_files(
        (folder / f"image_{number:05}.jpg", f"{int(labels[number - 1]):03}", split)
        for split, key in zip(SPLITS, ("trnid", "valid", "tstid"), strict=True)
        for number in map(int, read_mat(path, key))
    )


def cub(root: Path) -> Data:
    folder = locate(root, "train_test_split.txt").parent
    files, trains = (
        dict(line.split(maxsplit=1) for line in read_lines(folder / name))
        for name in ("images.txt", "train_test_split.txt")
    )
    splits = {key: "train" if flag == "1" else "test" for key, flag in trains.items()}
    return Data.of_classes(
        present(
            (ImageRef(x, folder / "images" / x), x.split("/")[0], splits[key])
            for key, x in files.items()
        )
    )


def plant_disease(root: Path) -> Data:
    train = locate(root, "train")
    folders = {"train": train, "test": train.with_name("test")}
    return Data.of_classes(x for split, own in folders.items() for x in in_classes(own, split))


def domainnet(root: Path, domain: str) -> Data:
    """The 40 classes that the published figures keep, of 345."""
    named = []
    for split in ("train", "test"):
        path = locate(root, f"{domain}_{split}_mini.txt", f"{domain}_{split}.txt")
        files = (line.rsplit(maxsplit=1)[0] for line in read_lines(path))
        named += [(x, x.split("/")[1], split) for x in files if x.split("/")[1] in _DOMAINNET]
    if not named:
        raise ValueError(f"{path.name} has none of the 40 classes that are kept, such as airplane")
    top = locate(root, f"{domain}/{named[0][1]}", near=path).parents[1]
    return Data.of_classes(present((ImageRef(x, top / x), name, split) for x, name, split in named))
