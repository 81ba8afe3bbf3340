"""The paper's data sets, by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qd4v_core.data.finding.files import require_folder
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.errors import InputError, some
from qd4v_core.progress import log
from qd4v_tools.readout.data import published_classes as classes
from qd4v_tools.readout.data import published_imagenet as imagenet
from qd4v_tools.readout.data import published_targets as targets
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.data.downloads import archives_in


class Entry(NamedTuple):
    """`layout` is what the folder holds, and `sizes` the published train, val and test."""

    read: Callable[[Path], Data]
    layout: str
    sizes: tuple[int, int, int] | None = None
    metric: str | None = None


_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_IMAGENET = "train/<wnid>/ and val/"
_BY_CLASS = "mean_per_class"

CATALOGUE = {
    "cifar10": Entry(
        partial(classes.cifar, classes=10), "cifar-10-batches-py/", (45000, 5000, 10000)
    ),
    "cifar100": Entry(
        partial(classes.cifar, classes=100), "cifar-100-python/", (44933, 5067, 10000)
    ),
    "cars": Entry(
        classes.cars,
        "cars_train/, cars_test/, devkit/ and cars_test_annos_withlabels.mat, or else car_ims/ "
        "and cars_annos.mat",
        (6494, 1650, 8041),
    ),
    "dtd": Entry(classes.dtd, "images/<class>/ and labels/train1.txt", (1880, 1880, 1880)),
    "aircraft": Entry(
        classes.aircraft, "images/ and images_variant_<split>.txt", (3334, 3333, 3333), _BY_CLASS
    ),
    "caltech101": Entry(
        classes.caltech101, "101_ObjectCategories/<class>/", (2550, 510, 6084), _BY_CLASS
    ),
    "flowers102": Entry(
        classes.flowers102, "jpg/, imagelabels.mat and setid.mat", (1020, 1020, 6149), _BY_CLASS
    ),
    "300w": Entry(
        targets.faces_300w, "01_Indoor/ and 02_Outdoor/, with .pts files", (179, 180, 240)
    ),
    "leeds": Entry(targets.leeds, "images/ and joints.mat", (960, 240, 800)),
    "celeba": Entry(
        targets.celeba,
        "img_align_celeba/, list_eval_partition.txt and list_landmarks_align_celeba.txt",
        (162770, 19867, 19962),
    ),
    "aloi": Entry(
        targets.aloi,
        "<object>/<object>_l<light>c<camera>.png, or else <object>/<object>_r<degrees>.png",
        (14400, 4800, 4800),
    ),
    "aloi-viewpoint": Entry(
        partial(targets.aloi, collections=("viewpoint",)),
        "<object>/<object>_r<degrees>.png",
        (14400, 4800, 4800),
    ),
    "causal3dident": Entry(
        targets.causal3dident,
        "trainset/ and testset/, with images_<k>/ and latents_<k>.npy",
        (204160, 51040, 0),
    ),
    "animal-pose": Entry(
        targets.animal_pose, "images/ and keypoints.json", (3760, 1179, 1178), "PCK"
    ),
    "mpii": Entry(
        targets.mpii, "images/ and mpii_human_pose_v1_u12_1.mat", (2099, 700, 699), "PCK"
    ),
    "cub": Entry(classes.cub, "images/, images.txt and train_test_split.txt"),
    "fc100": Entry(classes.fc100, "cifar-100-python/"),
    "plant-disease": Entry(classes.plant_disease, "train/<class>/ and test/<class>/"),
    "stl10": Entry(classes.stl10, "stl10_binary/"),
    "imagenet": Entry(imagenet.imagenet, _IMAGENET),
    "imagenet100": Entry(imagenet.imagenet100, f"{_IMAGENET}, and the wnids in imagenet100.txt"),
    **{
        f"imagenet-{kind}": Entry(partial(imagenet.shifted, kind=kind), "<wnid>/")
        for kind in ("r", "a", "sketch")
    },
    **{
        f"domainnet-{name}": Entry(
            partial(classes.domainnet, domain=name),
            f"{name}/, {name}_train.txt and {name}_test.txt",
        )
        for name in _DOMAINS
    },
    **{
        f"{task}-target" if target else task: Entry(
            partial(imagenet.breeds, task=task, target=target), f"{_IMAGENET}, and {task}.json"
        )
        for task in ("living17", "entity30")
        for target in (False, True)
    },
}


def read_named(name: str, root: Path) -> Data:
    entry = CATALOGUE[name]
    try:
        require_folder(root)
        data = entry.read(root)
        if not data.images:
            raise ValueError("it has no images there")
    except (InputError, OSError, RuntimeError, ValueError, LookupError, TypeError) as error:
        cause = str(error).replace("You can use download=True to download it", "").strip(". ")
        packed = [str(path.relative_to(root)) for path in archives_in(root)]
        hint = f" Unpack {some(packed, 3)} if you have not." if packed else ""
        raise InputError(
            f"{root} cannot be read as {name}: {cause}. It should hold {entry.layout}.{hint}"
        ) from None
    if isinstance(example := data.images[0].source, Path):
        log.info(f"Reading {root} as {name}, with images such as {example}.")
    if entry.sizes is not None:
        data = _with_sizes(data, entry.sizes)
        if (found := tuple(len(data.rows(split)) for split in SPLITS)) != entry.sizes:
            log.warning(f"{name} has splits of {found} images. The paper's are {entry.sizes}.")
    return replace(data, metric=entry.metric)


def _with_sizes(data: Data, sizes: tuple[int, int, int]) -> Data:
    """Carve the splits that are not distributed out of train, always alike. Images beyond the
    published number are dropped, and a smaller set keeps the proportions.
    """
    wanted = {x: n for x, n in zip(SPLITS[1:], sizes[1:], strict=True) if x not in data.splits}
    if not wanted:
        return data
    train = data.rows("train")
    splits = data.splits.copy()
    total = sizes[0] + sum(wanted.values())
    fraction = min(1, len(train) / total)
    train, surplus = _carve(data, train, max(0, len(train) - total))
    splits[surplus] = "unused"
    for split, count in wanted.items():
        train, carved = _carve(data, train, round(fraction * count))
        splits[carved] = split
    return replace(data, splits=splits).take(np.flatnonzero(splits != "unused"))


def _carve(data: Data, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rest of `rows`, and `count` of them. The people or animals of an image stay together."""
    if data.kind != "keypoints":
        return data.carve(rows, count, 0)
    images: dict[str, list[int]] = {}
    for row in rows:
        images.setdefault(str(data.images[row].source), []).append(row)
    if len(images) == len(rows):
        return data.carve(rows, count, 0)
    groups = list(images.values())
    chosen: list[int] = []
    for index in np.random.default_rng(0).permutation(len(groups)):
        if len(chosen) + len(groups[index]) <= count:
            chosen += groups[index]
    taken = np.isin(rows, chosen)
    return rows[~taken], rows[taken]
