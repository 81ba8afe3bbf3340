"""Readers of the published data sets' own layouts. `catalogue.py` says which set takes which."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_pretrain.reading.files import find_pictures
from qd4v_pretrain.reading.texts import read_lines
from qd4v_tools.readout.data import Data, Picture
from qd4v_tools.readout.folders import in_classes
from qd4v_tools.readout.keypoints import Pose, of_poses, read_mat

_MPII = (
    *("right ankle", "right knee", "right hip", "left hip", "left knee", "left ankle"),
    *("pelvis", "thorax", "upper neck", "head top"),
    *("right wrist", "right elbow", "right shoulder", "left shoulder", "left elbow", "left wrist"),
)
_CELEBA = ("left eye", "right eye", "nose", "left mouth", "right mouth")


def from_torchvision(root: Path, kind: str, splits: Sequence[str], folder: str) -> Data:
    """`folder` is the one that torchvision looks for, so `root` may be it or the one above."""
    from torchvision import datasets

    base, rows = root.resolve().parent if root.resolve().name == folder else root, []
    for split in splits:
        choice = {"train": split == "train"} if kind.startswith("CIFAR") else {"split": split}
        own = getattr(datasets, kind)(str(base), **choice)
        names = getattr(own, "classes", [])
        for index, (source, label) in enumerate(_items(own)):
            in_memory = isinstance(source, np.ndarray)
            picture = Picture(f"{split} {index}", source) if in_memory else Picture.of(source)
            # Flowers-102 comes with numbers only, and only some torchvisions name them.
            rows.append(
                (picture, f"{label + 1:03}" if kind == "Flowers102" else names[label], split)
            )
    return Data.of_classes(rows)


def _items(dataset: Any) -> Iterator[tuple[Any, int]]:
    """Without decoding, for which torchvision has no public way."""
    if hasattr(dataset, "_samples"):
        return iter(dataset._samples)
    if hasattr(dataset, "_image_files"):
        return zip(dataset._image_files, dataset._labels, strict=True)
    if hasattr(dataset, "targets"):
        return zip(dataset.data, dataset.targets, strict=True)
    return zip(dataset.data.transpose(0, 2, 3, 1), dataset.labels, strict=True)


def renamed(data: Data, names: Mapping[str, str]) -> Data:
    labels = (names.get(data.names[label], data.names[label]) for label in data.targets)
    return Data.of_classes(zip(data.pictures, labels, data.splits, strict=True))


def only_classes(data: Data, names: Sequence[str]) -> Data:
    """Those classes' pictures of every split, as a test split."""
    pairs = zip(data.pictures, (data.names[label] for label in data.targets), strict=True)
    return Data.of_classes((picture, name, "test") for picture, name in pairs if name in names)


def in_folders(root: Path, folders: Mapping[str, str]) -> Data:
    """`folders` gives each split's folder of class folders."""
    return Data.of_classes(
        x for split, name in folders.items() for x in in_classes(root / name, split)
    )


def caltech101(root: Path) -> Data:
    """25 pictures of each class train and 5 are val. The published sizes include the background."""
    data = in_folders(root, {"test": "101_ObjectCategories"})
    splits, chance = data.splits.copy(), np.random.default_rng(0)
    for label in range(len(data.names)):
        rows = chance.permutation(np.flatnonzero(data.targets == label))
        splits[rows[:25]], splits[rows[25:30]] = "train", "val"
    return replace(data, splits=splits)


def cub(root: Path) -> Data:
    files, trains = (
        dict(line.split(maxsplit=1) for line in read_lines(root / name))
        for name in ("images.txt", "train_test_split.txt")
    )
    return Data.of_classes(
        (
            Picture(x, root / "images" / x),
            x.split("/")[0],
            "train" if trains[key] == "1" else "test",
        )
        for key, x in files.items()
    )


def domainnet(root: Path, domain: str) -> Data:
    names = {
        split: [line.rsplit(maxsplit=1)[0] for line in read_lines(root / f"{domain}_{split}.txt")]
        for split in ("train", "test")
    }
    return Data.of_classes(
        (Picture(x, root / x), x.split("/")[1], split) for split in names for x in names[split]
    )


def imagenet100(root: Path) -> Data:
    wanted = read_lines(root / "imagenet100.txt")
    return _imagenet_classes(root, dict(zip(wanted, wanted, strict=True)))


def breeds(root: Path, task: str, target: bool) -> Data:
    """The file is what BREEDS' ``make_<task>`` returns: superclasses, their source and target
    subclasses as ImageNet's class numbers, and their names.
    """
    _, sides, names = json.loads((root / f"{task}.json").read_bytes())
    wnids = sorted(x.name for x in (root / "train").iterdir() if x.is_dir())
    if len(wnids) != 1000:
        raise ValueError(f"train has {len(wnids)} class folders, not 1000")
    groups = enumerate(sides[target])
    return _imagenet_classes(root, {wnids[x]: names[str(i)] for i, own in groups for x in own})


def _imagenet_classes(root: Path, names: Mapping[str, str]) -> Data:
    return Data.of_classes(
        (Picture.of(path), name, split)
        for split in ("train", "val")
        for wnid, name in names.items()
        for path in find_pictures(root / split / wnid)
    )


def faces_300w(root: Path) -> Data:
    poses = []
    for path in find_pictures(root):
        lines = read_lines(path.with_suffix(".pts"))
        points = np.array([x.split() for x in lines[lines.index("{") + 1 : -1]], dtype=float)
        poses.append(Pose(Picture.of(path), points.reshape(68, 2) - 1, "train"))
    return of_poses([f"point {index}" for index in range(68)], poses)


def celeba(root: Path) -> Data:
    """The aligned pictures' five landmarks."""
    from torchvision.datasets import CelebA

    base, poses = root.resolve().parent if root.resolve().name == "celeba" else root, []
    for split, theirs in (("train", "train"), ("val", "valid"), ("test", "test")):
        own = CelebA(str(base), theirs, "landmarks")
        for name, points in zip(own.filename, own.landmarks_align.view(-1, 5, 2), strict=True):
            picture = Picture.of(base / "celeba" / "img_align_celeba" / name)
            poses.append(Pose(picture, points.double().numpy(), split))
    return of_poses(_CELEBA, poses)


def mpii(root: Path) -> Data:
    """Every annotated person. The test pictures' annotations are not public."""
    poses = []
    for entry in read_mat(root / "mpii_human_pose_v1_u12_1.mat", "RELEASE")["annolist"]:
        picture = Picture.of(root / "images" / entry["image"]["name"])
        for person in _listed(entry["annorect"]):
            points = np.full((len(_MPII), 2), np.nan)
            for group in _listed(person.get("annopoints")):
                for point in _listed(group["point"]):
                    points[int(point["id"])] = point["x"], point["y"]
            poses.append(Pose(picture, points, "train"))
    return of_poses(_MPII, poses)


def _listed(value: Any) -> list[Any]:
    """MATLAB's arrays of one struct, or of none, lose their shape."""
    return [value] if isinstance(value, dict) else [] if value is None else list(value)


def aloi(root: Path) -> Data:
    """The viewpoint collection, whose files are ``<object>_r<degrees>``."""
    found = ((x, re.fullmatch(r"\d+_r(\d+)", x.stem)) for x in find_pictures(root))
    return Data.of_numbers(["degrees"], ((Picture.of(x), m[1], "train") for x, m in found if m))


def causal3dident(root: Path) -> Data:
    rows = []
    for folder in ("trainset", "testset"):
        for label in range(7):
            latents = np.load(root / folder / f"latents_{label}.npy")
            pictures = map(Picture.of, find_pictures(root / folder / f"images_{label}"))
            rows += [(x, own, "train") for x, own in zip(pictures, latents, strict=True)]
    return Data.of_numbers([f"latent {index}" for index in range(latents.shape[1])], rows)
