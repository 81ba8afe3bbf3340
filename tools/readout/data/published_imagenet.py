"""Readers of ImageNet, of the sets that are parts of it, and of those that share its classes."""

from collections.abc import Mapping
from pathlib import Path

from qd4v_core.data.decoding.texts import read_json, read_lines
from qd4v_core.data.finding.files import find_images, subfolders
from qd4v_core.progress import log
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.downloads import find, locate
from qd4v_tools.readout.data.folders import in_classes
from qd4v_tools.readout.data.matlab import read_mat

_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_SOLUTION = "LOC_val_solution.csv"


def imagenet(root: Path) -> Data:
    train = _train_folder(root)
    return Data.of_classes([*in_classes(train, "train"), *_val(train)])


def imagenet100(root: Path) -> Data:
    train = _train_folder(root)
    wanted = read_lines(locate(root, "imagenet100.txt"))
    return _of_classes(train, dict(zip(wanted, wanted, strict=True)))


def breeds(root: Path, task: str, target: bool) -> Data:
    """The file is what BREEDS' ``make_<task>`` returns: superclasses, their source and target
    subclasses as ImageNet's class numbers, and their names.
    """
    train = _train_folder(root)
    _, sides, names = read_json(locate(root, f"{task}.json"))
    wnids = [folder.name for folder in subfolders(train)]
    if len(wnids) != 1000:
        raise ValueError(f"{train} has {len(wnids)} class folders, not 1000")
    groups = enumerate(sides[target])
    return _of_classes(train, {wnids[x]: names[str(i)] for i, own in groups for x in own})


def shifted(root: Path, kind: str) -> Data:
    """ImageNet-R, -A or -Sketch. They look alike, so only a folder of the set's name is entered."""
    names = (f"imagenet-{kind}", kind, "images")
    while inner := [x for x in subfolders(root) if x.name.lower().replace("_", "-") in names]:
        root = inner[0]
    rows = list(in_classes(root, "test"))
    if not any(image.name.count("/") == 1 for image, _, _ in rows):
        raise ValueError("no folder in it holds images")
    return Data.of_classes(rows)


def _train_folder(root: Path) -> Path:
    # Kaggle's form has a second train/, of XML files.
    found = find(root, "train", "ILSVRC2012_img_train", wanted=_holds_images)
    if found is None:
        raise ValueError("it has no train/ with a folder of images for each class")
    return found


def _holds_images(train: Path) -> bool:
    return train.is_dir() and any(map(find_images, subfolders(train)[:10]))


def _of_classes(train: Path, names: Mapping[str, str]) -> Data:
    """`names` gives the class of each wnid that is kept."""
    if absent := [wnid for wnid in names if not (train / wnid).is_dir()]:
        raise ValueError(f"{train} has no {absent[0]}")
    files = {wnid: {"train": find_images(train / wnid), "val": []} for wnid in names}
    for image, wnid, _ in _val(train):
        if wnid in files:
            files[wnid]["val"].append(Path(str(image.source)))
    return Data.of_classes(
        (ImageRef.of(path), name, split)
        for split in ("train", "val")
        for wnid, name in names.items()
        for path in files[wnid][split]
    )


def _val(train: Path) -> list[tuple[ImageRef, str, str]]:
    """As it is distributed, val/ is flat, and its labels are elsewhere."""
    folders = (train.with_name(name) for name in ("val", "validation", "ILSVRC2012_img_val"))
    if (val := next(filter(Path.is_dir, folders), None)) is None:
        return []
    if subfolders(val):
        return list(in_classes(val, "val"))
    wnids = _val_wnids(train.parent)
    files = find_images(val)
    rows = [(ImageRef.of(path), wnids[path.stem], "val") for path in files if path.stem in wnids]
    if len(rows) < len(files):
        log.warning(
            f"Left out {len(files) - len(rows)} images in {val} that have no labels. Unpack "
            f"ILSVRC2012_devkit_t12 or put Kaggle's {_SOLUTION} beside it, or sort it into classes."
        )
    return sorted(rows, key=lambda row: (row[1], row[0].name))  # as if they were in class folders


def _val_wnids(folder: Path) -> dict[str, str]:
    """By the image's stem. `folder` holds val/."""
    if truth := find(folder, f"data/{_GROUND_TRUTH}", _GROUND_TRUTH, depth=1):
        # The devkit numbers the classes in an order of its own, which is not that of the wnids.
        synsets = read_mat(truth.with_name("meta.mat"), "synsets")
        wnids = {int(synset["ILSVRC2012_ID"]): synset["WNID"] for synset in synsets}
        numbers = enumerate(read_lines(truth), 1)
        return {f"ILSVRC2012_val_{index:08}": wnids[int(number)] for index, number in numbers}
    folder = folder.absolute()
    for above in (folder, *folder.parents[:3]):  # Kaggle's is above ILSVRC/Data/CLS-LOC
        if (above / _SOLUTION).is_file():
            rows = (line.split(",") for line in read_lines(above / _SOLUTION)[1:])
            return {stem: boxes.split()[0] for stem, boxes in rows}
    return {}
