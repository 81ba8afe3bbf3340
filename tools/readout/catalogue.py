"""The paper's data sets, by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_pretrain.reading.words import SPLITS
from qd4v_tools.readout import published_sets as sets
from qd4v_tools.readout.data import Data
from qd4v_tools.readout.keypoints import read_coco, read_leeds


class Entry(NamedTuple):
    """`layout` is what the folder holds, and `sizes` the published train, val and test."""

    read: Callable[[Path], Data]
    layout: str
    sizes: tuple[int, int, int] | None = None
    metric: str | None = None


def _torchvision(kind: str, folder: str, *splits: str) -> tuple[Callable[[Path], Data], str]:
    read = partial(sets.from_torchvision, kind=kind, splits=splits or SPLITS, folder=folder)
    return read, f"{folder}/, as torchvision's {kind} reads it"


def _folders(**folders: str) -> tuple[Callable[[Path], Data], str]:
    layout = " and ".join(f"{name}/<class>/".removeprefix("./") for name in folders.values())
    return partial(sets.in_folders, folders=folders), layout


_CIFAR100 = _torchvision("CIFAR100", "cifar-100-python", "train", "test")
_STL10 = _torchvision("STL10", "stl10_binary", "train", "test")
# FC100's test classes are four of CIFAR-100's superclasses.
_FC100 = (
    *("beaver", "dolphin", "otter", "seal", "whale"),
    *("bee", "beetle", "butterfly", "caterpillar", "cockroach"),
    *("fox", "porcupine", "possum", "raccoon", "skunk"),
    *("baby", "boy", "girl", "man", "woman"),
)
_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_IMAGENET = "train/<wnid>/ and val/<wnid>/"
_BY_CLASS = "mean_per_class"

CATALOGUE = {
    "cifar10": Entry(
        *_torchvision("CIFAR10", "cifar-10-batches-py", "train", "test"), (45000, 5000, 10000)
    ),
    "cifar100": Entry(*_CIFAR100, (44933, 5067, 10000)),
    "cars": Entry(
        *_torchvision("StanfordCars", "stanford_cars", "train", "test"), (6494, 1650, 8041)
    ),
    "dtd": Entry(*_torchvision("DTD", "dtd"), (1880, 1880, 1880)),
    "aircraft": Entry(
        *_torchvision("FGVCAircraft", "fgvc-aircraft-2013b"), (3334, 3333, 3333), _BY_CLASS
    ),
    "caltech101": Entry(
        sets.caltech101, "101_ObjectCategories/<class>/", (2550, 510, 6084), _BY_CLASS
    ),
    "flowers102": Entry(*_torchvision("Flowers102", "flowers-102"), (1020, 1020, 6149), _BY_CLASS),
    "300w": Entry(sets.faces_300w, "01_Indoor/ and 02_Outdoor/, with .pts files", (179, 180, 240)),
    "leeds": Entry(read_leeds, "images/ and joints.mat", (960, 240, 800)),
    "celeba": Entry(
        sets.celeba, "celeba/, as torchvision's CelebA reads it", (162770, 19867, 19962)
    ),
    "aloi": Entry(sets.aloi, "<object>/<object>_r<degrees>.png", (14400, 4800, 4800)),
    "causal3dident": Entry(
        sets.causal3dident,
        "trainset/ and testset/, with images_<k>/ and latents_<k>.npy",
        (204160, 51040, 0),
    ),
    "animal-pose": Entry(
        lambda root: read_coco([root / "keypoints.json"], root, corners=True),
        "images/ and keypoints.json",
        (3760, 1179, 1178),
        "PCK",
    ),
    "mpii": Entry(sets.mpii, "images/ and mpii_human_pose_v1_u12_1.mat", (2099, 700, 699), "PCK"),
    "cub": Entry(sets.cub, "images/, images.txt and train_test_split.txt"),
    "fc100": Entry(lambda root: sets.only_classes(_CIFAR100[0](root), _FC100), _CIFAR100[1]),
    "plant-disease": Entry(*_folders(train="train", test="test")),
    "stl10": Entry(lambda root: sets.renamed(_STL10[0](root), {"car": "automobile"}), _STL10[1]),
    "imagenet": Entry(*_folders(train="train", val="val")),
    "imagenet100": Entry(sets.imagenet100, f"{_IMAGENET}, and the wnids in imagenet100.txt"),
    **{f"imagenet-{name}": Entry(*_folders(test=".")) for name in ("r", "a", "sketch")},
    **{
        f"domainnet-{name}": Entry(
            partial(sets.domainnet, domain=name), f"{name}/, {name}_train.txt and {name}_test.txt"
        )
        for name in _DOMAINS
    },
    **{
        task + "-target" * target: Entry(
            partial(sets.breeds, task=task, target=target), f"{_IMAGENET}, and {task}.json"
        )
        for task in ("living17", "entity30")
        for target in (False, True)
    },
}


def read_named(name: str, root: Path) -> Data:
    entry = CATALOGUE[name]
    try:
        data = entry.read(root)
        if not data.pictures:
            raise ValueError("it has no pictures there")
    except (InputError, OSError, RuntimeError, ValueError, LookupError, TypeError) as error:
        cause = str(error).replace("You can use download=True to download it", "").strip(". ")
        raise InputError(
            f"{root} cannot be read as {name}: {cause}. It should hold {entry.layout}."
        ) from None
    if entry.sizes is not None:
        data = _with_sizes(data, entry.sizes)
        if (found := tuple(len(data.rows(split)) for split in SPLITS)) != entry.sizes:
            log.warning(f"{name} has splits of {found} pictures. The paper's are {entry.sizes}.")
    return replace(data, metric=entry.metric)


def _with_sizes(data: Data, sizes: tuple[int, int, int]) -> Data:
    """Carve the splits that are not distributed out of train, always alike. Pictures beyond the
    published number are dropped, and a smaller set keeps the proportions.
    """
    wanted = {x: n for x, n in zip(SPLITS[1:], sizes[1:], strict=True) if x not in data.splits}
    train, splits, total = data.rows("train"), data.splits.copy(), sizes[0] + sum(wanted.values())
    if not wanted:
        return data
    share = min(1, len(train) / total)
    train, surplus = data.carve(train, max(0, len(train) - total), 0)
    splits[surplus] = "unused"
    for split, count in wanted.items():
        train, carved = data.carve(train, round(share * count), 0)
        splits[carved] = split
    return replace(data, splits=splits).take(np.flatnonzero(splits != "unused"))
