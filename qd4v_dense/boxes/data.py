"""Opens a detection data set in any supported layout, and checks its boxes against its pictures."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qd4v_dense.boxes import coco, voc
from qd4v_dense.boxes.records import Labelled, Truth
from qd4v_dense.splits import SPLITS
from qd4v_pretrain import runs
from qd4v_pretrain.errors import InputError, did_you_mean, raise_problems
from qd4v_pretrain.images import check_each, open_image, orientation, read_picture, require_folder
from qd4v_pretrain.progress import log


@dataclass(frozen=True)
class BoxData:
    """`rule` is how this data set is scored: ``voc07`` or ``coco``."""

    splits: dict[str, list[Labelled]]
    layout: str
    rule: str

    def class_names(self) -> list[str]:
        return sorted({b.name for split in self.splits.values() for x in split for b in x.boxes})


def read_boxes(root: Path, wanted: Sequence[str] = SPLITS) -> BoxData:
    if not (root.is_file() and root.suffix.lower() == ".json"):
        require_folder(root)
    if years := voc.find_years(root):
        rule = "voc07" if voc.is_2007(years) else "coco"
        data = BoxData(voc.read_voc(years, wanted), "VOC", rule)
    elif files := coco.find_json(root):
        splits = {name: coco.read_coco(files[name], root, name) for name in wanted if name in files}
        data = BoxData(splits, "COCO", "coco")
    else:
        raise InputError(
            f"{root} holds no boxes. Expected are Annotations/*.xml beside JPEGImages/, the same "
            "under VOCdevkit/VOC2007/, or COCO's JSON in this folder or one below. "
            "Pass the folder above them as --data."
        )
    owners: dict[Path, str] = {}
    problems = []
    for name, split in data.splits.items():
        for item in split:
            if item.picture in owners:
                problems.append(f"{item.picture}: in {owners[item.picture]} and again in {name}")
            owners[item.picture] = name
    raise_problems("A picture may be listed only once. Remove one listing of each:", problems)
    return data


def check_boxes(
    splits: Mapping[str, Sequence[Labelled]], classes: Sequence[str]
) -> dict[str, list[Truth]]:
    """Decodes every picture. Boxes are turned upright and clipped, and empty ones are dropped."""
    items = [item for split in splits.values() for item in split]
    numbers = {name: number for number, name in enumerate(classes)}
    strangers = {b.name: x.source for x in items for b in x.boxes if b.name not in numbers}
    raise_problems(
        f"These classes are not among the detector's ({', '.join(classes[:20])}). Rename them:",
        [f"{path}: '{name}'.{did_you_mean(name, classes)}" for name, path in strangers.items()],
    )
    checked: dict[Path, tuple[Truth, Counter[str]]] = {}

    def check(item: Labelled) -> None:
        checked[item.picture] = _check(item, numbers)

    check_each(items, check, "Checking pictures")
    for what in sorted({what for _, counts in checked.values() for what in counts}):
        first = next(item.picture.name for item in items if checked[item.picture][1][what])
        total = sum(counts[what] for _, counts in checked.values())
        log.info(f"{what}: {total}, such as in {first}.")
    return {name: [checked[item.picture][0] for item in split] for name, split in splits.items()}


def fingerprint(truths: Sequence[Truth]) -> str:
    digest = hashlib.sha256(runs.fingerprint([truth.picture for truth in truths]).encode())
    for truth in truths:
        for values in (truth.corners, truth.classes, truth.difficult, truth.crowd):
            digest.update(values.tobytes())
    return digest.hexdigest()


def _check(item: Labelled, numbers: Mapping[str, int]) -> tuple[Truth, Counter[str]]:
    size = read_picture(item.picture).size
    corners = np.array([box.corners for box in item.boxes], dtype=np.float64).reshape(-1, 4)
    if not np.isfinite(corners).all():
        raise InputError(f"{item.source}: a box of {item.picture.name} is not finite. Correct it.")
    if len(corners):
        corners = _upright(corners, item, size)
    inside = corners.clip(0, size * 2)
    kept = (inside[:, 2:] > inside[:, :2]).all(axis=1)
    counts = {
        "Boxes dropped for having no area": int((~kept).sum()),
        # A pixel's worth is only a tool that counts from 0, or its rounding.
        "Boxes clipped at the edge": int((np.abs(inside - corners)[kept] > 1).any(axis=1).sum()),
        "Pictures with no box": int(not kept.any()),
    }
    boxes = [box for box, keep in zip(item.boxes, kept, strict=True) if keep]
    truth = Truth(
        item.picture,
        size,
        inside[kept],
        np.array([numbers[box.name] for box in boxes], dtype=np.int64),
        np.array([box.difficult for box in boxes], dtype=bool),
        np.array([box.crowd for box in boxes], dtype=bool),
    )
    return truth, +Counter(counts)


def _upright(corners: np.ndarray, item: Labelled, upright: tuple[int, int]) -> np.ndarray:
    with open_image(item.picture) as header:
        turn = orientation(header)
    stored = upright[::-1] if turn > 4 else upright
    if item.size not in (None, upright, stored):
        raise InputError(
            f"{item.source}: it gives the size of {item.picture.name} as {item.size}, but that is "
            f"{upright}. Export the boxes at the picture's size."
        )
    if turn != 1 and (item.size is None or stored == upright):
        raise InputError(
            f"{item.picture}: its EXIF orientation is {turn}, and its boxes could have been drawn "
            "either way up. Save the picture as it was labelled, without the tag."
        )
    if turn == 1 or item.size == upright:
        return corners
    x, y = corners[:, [1, 3]], corners[:, [0, 2]]
    x = upright[0] - x[:, ::-1] if turn in (6, 7) else x
    y = upright[1] - y[:, ::-1] if turn in (7, 8) else y
    return np.stack([x, y], axis=2).reshape(-1, 4)
