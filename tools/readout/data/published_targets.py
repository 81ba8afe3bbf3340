"""Readers of the published keypoint and regression sets. `catalogue.py` says which takes which."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core.data.decoding.texts import read_json, read_lines
from qd4v_core.data.finding.files import find_files, find_images
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.progress import log
from qd4v_tools.readout.data.dataset import Data, ImageRef
from qd4v_tools.readout.data.downloads import find, locate, present
from qd4v_tools.readout.data.keypoints import Pose, of_poses, read_leeds
from qd4v_tools.readout.data.matlab import read_mat

_MPII = (
    *("right ankle", "right knee", "right hip", "left hip", "left knee", "left ankle"),
    *("pelvis", "thorax", "upper neck", "head top"),
    *("right wrist", "right elbow", "right shoulder", "left shoulder", "left elbow", "left wrist"),
)
_CELEBA = ("left eye", "right eye", "nose", "left mouth", "right mouth")
_FACE_CROP = 1.5  # times the longer side of the landmarks' box
# ALOI's collections, by how their files' names end. The groups are the targets.
_ALOI = {"illumination": r"l(?P<light>[1-8])c(?P<camera>[1-3])", "viewpoint": r"r(?P<degrees>\d+)"}


def faces_300w(root: Path) -> Data:
    """Each image is cut to a square around its landmarks, since many show several faces."""
    indoor = find(root, "01_Indoor")
    folders = [indoor, locate(root, "02_Outdoor", near=indoor)] if indoor else [root]
    images = {x.with_suffix(""): x for folder in folders for x in find_images(folder)}
    labels = [path for folder in folders for path in find_files(folder, (".pts",))]
    if bare := images.keys() - {path.with_suffix("") for path in labels}:
        log.warning(f"Skipped {len(bare)} images with no .pts file, such as {images[min(bare)]}.")
    named = ((images.get(x.with_suffix(""), x.with_suffix(".png")), x) for x in labels)
    rows, units = [], []
    for image, path, split in present((ImageRef.of(file), x, "train") for file, x in named):
        points = _read_pts(path)
        low, high = points.min(axis=0), points.max(axis=0)
        extent = max(1, *(high - low))
        side = int(np.ceil(_FACE_CROP * extent))
        left, top = map(int, np.floor((low + high - side) / 2))
        face = image._replace(box=(left, top, left + side, top + side))
        rows.append((face, ((points - (left, top)) / side).ravel(), split))
        units.append([side / extent] * 2)
    names = [f"point {index} {axis}" for index in range(68) for axis in "xy"]
    return replace(Data.of_numbers(names, rows), kind="keypoints", units=np.array(units))


def _read_pts(path: Path) -> np.ndarray:
    """(68, 2). The files count pixels from 1."""
    lines = read_lines(path)
    try:
        rows = [line.split() for line in lines[lines.index("{") + 1 : lines.index("}")]]
        return np.asarray_chkfinite(np.array(rows, dtype=float).reshape(68, 2)) - 1
    except ValueError:
        raise ValueError(f"{path} does not have 68 points between braces") from None


def leeds(root: Path) -> Data:
    folder = locate(root, "joints.mat").parent
    if (folder / "visualized").is_dir() and not (folder / "images").is_dir():
        raise ValueError("it has no images/, and those in visualized/ have the joints drawn on")
    return read_leeds(folder)


def celeba(root: Path) -> Data:
    """The aligned images' five landmarks. Kaggle's copy has the same lists as CSV files."""

    def rows_of(name: str) -> dict[str, list[str]]:
        lines = read_lines(locate(root, f"{name}.txt", f"{name}.csv"))
        rows = (re.split(r"[\s,]+", line) for line in lines)
        return {row[0]: row[1:] for row in rows if row[0].endswith(".jpg")}  # less the headers

    parts, landmarks = rows_of("list_eval_partition"), rows_of("list_landmarks_align_celeba")
    folder = locate(root, "img_align_celeba")
    poses = (
        Pose(ImageRef.of(folder / name), np.array(landmarks[name], float).reshape(5, 2), split)
        for number, split in enumerate(SPLITS)
        for name, part in parts.items()
        if int(part[0]) == number
    )
    return of_poses(_CELEBA, present(poses))


def animal_pose(root: Path) -> Data:
    """Like COCO's JSON, but ``images`` maps ids to names, and a box ends with its far corner."""
    path = locate(root, "keypoints.json")
    document = read_json(path)
    folder = locate(root, "images", near=path)
    poses = []
    for entry in document["annotations"]:
        values = np.array(entry["keypoints"], dtype=float).reshape(-1, 3)
        points = np.where(values[:, 2:] > 0, values[:, :2], np.nan)
        image = ImageRef.of(folder / document["images"][str(entry["image_id"])])
        poses.append(Pose(image, points, "train", entry["bbox"], source=path))
    named = (category.get("keypoints") for category in document.get("categories", []))
    joints = next(filter(None, named), [f"point {index}" for index in range(20)])
    return of_poses(joints, present(poses))


def mpii(root: Path) -> Data:
    """Every annotated person. The test images' annotations are not public."""
    path = locate(root, "mpii_human_pose_v1_u12_1.mat")
    folder = locate(root, "images", near=path)
    poses = []
    for entry in _listed(read_mat(path, "RELEASE")["annolist"]):
        image = ImageRef.of(folder / entry["image"]["name"])
        for person in _listed(entry["annorect"]):
            points = np.full((len(_MPII), 2), np.nan)
            for group in _listed(person.get("annopoints")):
                for point in _listed(group["point"]):
                    points[int(point["id"])] = point["x"], point["y"]
            if np.isfinite(points).any():
                poses.append(Pose(image, points, "train", source=path))
    return of_poses(_MPII, present(poses))


def _listed(value: Any) -> list[Any]:
    """MATLAB's arrays of one struct, or of none, lose their shape."""
    if value is None:
        return []
    return [value] if isinstance(value, dict) else list(value)


def aloi(root: Path, collections: tuple[str, ...] = tuple(_ALOI)) -> Data:
    """Of `collections`, the one that shows the most objects, and of whole ones the first. All of
    them unpack into the same folders, one for each object.
    """
    # The objects' masks have the viewpoint collection's file names.
    files = [x for x in find_images(root) if not x.parent.parent.name.startswith("mask")]
    patterns = {name: re.compile(rf"\d+_{_ALOI[name]}") for name in collections}
    found = {
        name: [(path, match) for path in files if (match := pattern.fullmatch(path.stem))]
        for name, pattern in patterns.items()
    }
    chosen = max(found, key=lambda name: len({x.stem.partition("_")[0] for x, _ in found[name]}))
    paths: dict[str, Path] = {}
    for path, _ in found[chosen]:
        if paths.setdefault(path.stem, path) != path:  # at another size, or in grey
            raise ValueError(f"it has both {paths[path.stem]} and {path}, so pass a deeper folder")
    rows = ((ImageRef.of(path), match.groups(), "train") for path, match in found[chosen])
    return Data.of_numbers(list(patterns[chosen].groupindex), rows)


def causal3dident(root: Path) -> Data:
    """An image's number is its row of latents."""
    train = locate(root, "trainset")
    rows = []
    for folder in (train, locate(root, "testset", near=train)):
        for label in range(7):
            latents = np.load(folder / f"latents_{label}.npy")
            images = folder / f"images_{label}"
            paths = {int(path.stem): path for path in find_images(images)}
            files = (paths.get(index, images / f"{index}.png") for index in range(len(latents)))
            rows += [(ImageRef.of(x), own, "train") for x, own in zip(files, latents, strict=True)]
    return Data.of_numbers([f"latent {index}" for index in range(latents.shape[1])], present(rows))
