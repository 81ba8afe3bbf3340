"""Keypoints: COCO's JSON, and Leeds Sports Pose's ``joints.mat``."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qd4v_core.data.decoding.frames import find_frame
from qd4v_core.data.decoding.texts import read_json
from qd4v_core.data.finding.files import IMAGES
from qd4v_core.data.finding.finder import Finder
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import split_in
from qd4v_core.data.lists import Lists, find_lists
from qd4v_core.data.splits import assign_splits, settle, settle_labelled
from qd4v_core.errors import InputError, report_problems
from qd4v_core.progress import log
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.matlab import read_mat

_LEEDS = (
    *("right ankle", "right knee", "right hip", "left hip", "left knee", "left ankle"),
    *("right wrist", "right elbow", "right shoulder", "left shoulder", "left elbow", "left wrist"),
    *("neck", "head top"),
)
_CROP = 1.25


class Pose(NamedTuple):
    """`points` (J, 2) are pixels, NaN where not visible. The object's `box` is left, top, right,
    bottom: left out, that of its points. `size` is the image's, as it was labelled.
    """

    image: ImageRef
    points: np.ndarray
    split: str
    box: Sequence[float] | None = None
    size: tuple[int, int] | None = None
    source: object = "its keypoints"


def of_poses(joints: Sequence[str], poses: Iterable[Pose], drawn_on: str = "auto") -> Data:
    """If any image has several objects, each object is cut out around its box."""
    listed = [pose for pose in poses if np.isfinite(pose.points).any()]
    cut = max(Counter(str(pose.image.source) for pose in listed).values(), default=0) > 1
    if cut:
        log.info("Some images have several objects, so each is cut out around its box.")
    upright, problems = [], []
    for pose in listed:
        try:
            drawn = find_frame(str(pose.image.source), pose.source, pose.size, drawn_on)
        except InputError as error:
            problems.append(str(error))
            continue
        points = drawn.points(pose.points)
        around = points if pose.box is None else drawn.points(np.reshape(pose.box, (2, 2)))
        box = [*np.nanmin(around, axis=0), *np.nanmax(around, axis=0)]
        upright.append(pose._replace(points=points, box=box, size=drawn.upright))
    report_problems("These images cannot be used:", list(dict.fromkeys(problems)))
    crops = _as_data(joints, upright, cut=True)
    return crops if cut else replace(_as_data(joints, upright, cut=False), as_crops=crops)


def _as_data(joints: Sequence[str], poses: Sequence[Pose], cut: bool) -> Data:
    """Each pose is upright, and has its box and its image's size."""
    rows, units = [], []
    for image, points, split, box, size, _ in poses:
        origin, frame = np.zeros(2), np.array(size)
        low, high = np.array(box).reshape(2, 2)
        extent = max(1, *(high - low))
        if cut:
            frame = np.minimum(np.ceil(_CROP * np.maximum(high - low, extent / 4)), 2 * frame)
            origin = np.floor((low + high - frame) / 2)
            left, top, right, bottom = map(int, [*origin, *(origin + frame)])
            image = image._replace(box=(left, top, right, bottom))
        rows.append((image, ((points - origin) / frame).ravel(), split))
        units.append(frame / extent)
    data = Data.of_numbers([f"{joint} {axis}" for joint in joints for axis in "xy"], rows)
    return replace(data, kind="keypoints", units=np.array(units))


def read_leeds(root: Path, drawn_on: str = "auto") -> Data:
    """``joints`` is 14 x 3 x N or 3 x 14 x N, and image k is the one numbered k + 1."""
    path = root / "joints.mat"
    joints = np.asarray(read_mat(path, "joints"))
    if joints.ndim != 3 or sorted(joints.shape[:2]) != [3, 14] or joints.dtype.kind not in "fiu":
        raise InputError(f"{path}: joints is {joints.shape}, not 14 x 3 x N or 3 x 14 x N numbers.")
    joints = joints.transpose((2, 1, 0) if len(joints) == 3 else (2, 0, 1)).astype(float)
    points = np.where(_visible(joints)[..., None], joints[..., :2], np.nan)

    tree = Tree(root)
    folder = root / "images" if (root / "images").is_dir() else root
    images = [file for file in tree.images() if folder in file.path.parents]
    lists = find_lists(tree)
    splits = settle(assign_splits(root, images, lists))
    poses, problems = [], []
    for file in _as_listed(splits, lists, Finder(root, images)):
        number = int(["0", *re.findall("[0-9]+", file.stem)][-1])
        if 1 <= number <= len(points):
            poses.append(Pose(ImageRef.of(file), points[number - 1], splits[file], source=path))
        else:
            problems.append(f"{file.name}: its number is not from 1 to {len(points)}")
    report_problems(f"These do not fit {path}. Correct or remove them:", problems)
    return of_poses(_LEEDS, poses, drawn_on)


def _visible(joints: np.ndarray) -> np.ndarray:
    """Of (N, 14, 3). The extended set flags the visible joints, and the original the hidden ones.

    The extended set puts hidden joints outside the image. Failing that, most joints are visible.
    """
    flagged, inside = joints[..., 2] != 0, (joints[..., :2] > 0).all(axis=2)
    if flagged.any() and not flagged.all() and inside[~flagged].mean() < 0.5:
        return flagged
    return flagged if flagged.mean() > 0.5 else ~flagged


def _as_listed(
    splits: Mapping[Path, str], lists: Mapping[Path, Lists], finder: Finder
) -> list[Path]:
    """In the lists' order, on which the seeded parts of stored runs depend."""
    lines = (x for own in lists.values() for _, _, names in own.read(finder) for x in names)
    return [
        path for path in dict.fromkeys([*map(finder, lines), *splits]) if path and path in splits
    ]


def read_coco(tree: Tree, paths: Sequence[Path], drawn_on: str) -> Data:
    root = tree.root
    finder = Finder(root, tree.files(*IMAGES))
    poses = []
    joints: list[str] = []
    for path in paths:
        split = split_in(path.stem) or tree.place_of(path.parent).split or ""
        if not split and path.parent != root:
            split = split_in(path.parent.name) or ""
        document = read_json(path)
        finder.problems = []
        try:
            named = (x.get("keypoints") for x in document.get("categories", []))
            joints = joints or [str(name) for name in next(filter(None, named), [])]
            poses += [x._replace(source=path) for x in _coco_poses(document, finder, split)]
        except (KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise InputError(
                f"{path} cannot be read ({error!r}). Export it again as COCO."
            ) from None
        report_problems(f"{path} names images that cannot be found:", finder.problems)
    if unstated := {Path(str(pose.image.source)) for pose in poses if not pose.split}:
        assigned = assign_splits(root, list(finder.files.values()), find_lists(tree))
        splits = settle_labelled(assigned, unstated)
        if "train" not in splits.values() and len(paths) == 1:
            splits = dict.fromkeys(splits, "train")
        placed = (
            x._replace(split=x.split or splits.get(Path(str(x.image.source)), "")) for x in poses
        )
        poses = [pose for pose in placed if pose.split]
    counts = sorted({len(pose.points) for pose in poses})
    if not counts:
        raise InputError(f"{paths[0]} has no object with a visible keypoint. Label some.")
    if len(counts) != 1:
        raise InputError(f"{paths[0]}: objects have {counts} keypoints. Give all the same number.")
    if len(joints) != counts[0]:
        joints = [f"point {index}" for index in range(counts[0])]
    return of_poses(joints, poses, drawn_on)


def _coco_poses(document: Any, finder: Finder, split: str) -> list[Pose]:
    listed = document["images"]
    if isinstance(listed, dict):  # Animal Pose's map ids to file names
        listed = [{"id": key, "file_name": name} for key, name in listed.items()]
    images = {str(image["id"]): image for image in listed}
    poses = []
    for entry in document["annotations"]:
        values = np.array(entry.get("keypoints") or [], dtype=float).reshape(-1, 3)
        if entry.get("iscrowd") or not (values[:, 2] > 0).any():
            continue
        image = images[str(entry["image_id"])]
        box = None
        if entry.get("bbox"):
            low, extent = np.array(entry["bbox"], dtype=float).reshape(2, 2)
            box = [*low, *(low + extent)]
        points = np.where(values[:, 2:] > 0, values[:, :2], np.nan)
        if not (np.abs([*(box or []), *values[values[:, 2] > 0].ravel()]) < 1e9).all():
            raise ValueError(f"a number of {image['file_name']} is not finite")
        size = (int(image["width"]), int(image["height"])) if image.get("width") else None
        if file := finder(str(image["file_name"]), split or None):
            poses.append(Pose(ImageRef(str(image["file_name"]), file), points, split, box, size))
    return poses
