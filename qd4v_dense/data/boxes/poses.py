"""Labelled keypoints: which object each belongs to, their names, and which mirror each other."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from qd4v_core.data.sides import mirror_names
from qd4v_dense.data.boxes.records import Box, Labelled, Pose

_MARGIN = 0.1  # of the longer side, around keypoints that were drawn with no box


def points_of(pose: Pose) -> np.ndarray:
    """(K, 3): x, y, and COCO's visibility, where 0 is not labelled. Raises a ValueError."""
    count = len(pose.names)
    columns = pose.columns
    if repeated := [name for name in pose.names if pose.names.count(name) > 1]:
        raise ValueError(f"it has the keypoint '{repeated[0]}' twice")
    try:
        values = np.array(pose.values, dtype=float).ravel()
    except (ValueError, TypeError, OverflowError):
        raise ValueError("its keypoints are not a list of numbers") from None
    if len(values) != count * columns:
        raise ValueError(
            f"it has {len(values)} numbers, and {count} keypoints take {count * columns}"
        )
    points = values.reshape(count, columns)
    if columns == 2:  # tools write a point that is not there as zeros, or below
        points = np.c_[points, 2 * (~(points <= 0).all(axis=1))]
    if not ((points[:, 2] >= 0) & (points[:, 2] <= 2)).all():
        raise ValueError("a keypoint's visibility is not 0, 1 or 2")
    if not (np.abs(points[points[:, 2] > 0]) < 1e9).all():
        raise ValueError("a keypoint is not finite")
    return np.where(points[:, 2:] > 0, points, 0)


def has_keypoints(items: Iterable[Labelled]) -> bool:
    return any(item.poses or any(box.keypoints for box in item.boxes) for item in items)


def keypoint_names(items: Iterable[Labelled]) -> list[str]:
    """Of all classes, in the order in which they first appear."""
    poses = (box.keypoints for item in items for box in item.boxes if box.keypoints)
    return list(dict.fromkeys(name for pose in poses for name in pose.names))


def mirrored_pairs(items: Iterable[Labelled], names: Sequence[str]) -> list[tuple[str, str]] | None:
    """Those that the data states, or else that the names' left and right show. None is unknown."""
    poses = [box.keypoints for item in items for box in item.boxes if box.keypoints]
    if poses and all(pose.mirror for pose in poses):
        partners = {a: b for pose in poses for a, b in zip(pose.names, pose.mirror, strict=True)}
    else:
        partners = mirror_names(names)
        sided = len(names) == 1 or any(name != other for name, other in partners.items())
        if len(partners) < len(names) or not sided:
            return None
    return [(a, b) for a, b in partners.items() if a < b and {a, b} <= set(names)]


def advice_on_points(items: Sequence[Labelled]) -> str:
    """For labels that are points or lines and nothing else. For any others it is empty."""
    areas = any(box.drawn != "stroke" for item in items for box in item.boxes)
    if areas or any(item.tags for item in items):
        return ""
    if any(pose.name for item in items for pose in item.poses):
        return (
            "They hold skeletons of points. To find those, pass `MODEL.KEYPOINT_ON True` to "
            "train-det."
        )
    if not any(item.poses or item.strokes or item.unused for item in items):
        return ""
    return (
        "They hold only points or lines. For keypoints, draw a box around each object, give each "
        "of its points a label of its own, and pass `MODEL.KEYPOINT_ON True` to train-det. For the "
        "same landmarks once in each image, give linear-eval a CSV file with a column for each x "
        "and y. To count objects, draw a small box on each."
    )


def skeletons_of_boxes(items: Sequence[Labelled]) -> dict[str, str]:
    """The labels of skeletons that mostly lie in boxes with other labels, each with the commonest
    of those. CVAT gives no box a skeleton's label, so one object is often drawn with two.
    """
    boxed = {box.name for item in items for box in item.boxes}
    around: dict[str, list[str | None]] = {}
    for item in items:
        for pose in item.poses:
            if pose.name and pose.name not in boxed:
                index = _owner(item.boxes, pose, any_class=True)
                owner = None if index is None else item.boxes[index].name
                around.setdefault(pose.name, []).append(owner)
    return {
        name: Counter(filter(None, owners)).most_common(1)[0][0]
        for name, owners in around.items()
        if 4 * owners.count(None) <= len(owners)
    }


def attach(
    objects: Sequence[Box], poses: Sequence[Box], of_boxes: Mapping[str, str]
) -> tuple[list[Box], int]:
    """Gives loose keypoints to the object of their group, or else to the smallest one around them
    that lacks them. A named skeleton that lies in no object becomes one. See `skeletons_of_boxes`.

    Also counts the points that are left over.
    """
    found = list(objects)
    strays = 0
    for pose in sorted(poses, key=lambda x: x.group is None):
        assert pose.keypoints is not None
        if (index := _owner(found, pose, pose.name in of_boxes)) is not None:
            own, more = found[index].keypoints or Pose([], []), pose.keypoints
            joined = Pose([*own.names, *more.names], [*own.values, *more.values])
            found[index] = found[index]._replace(keypoints=joined)
        elif pose.name:
            (x0, y0, x1, y1) = pose.corners
            margin = _MARGIN * max(x1 - x0, y1 - y0)
            corners = (x0 - margin, y0 - margin, x1 + margin, y1 + margin)
            found.append(pose._replace(name=of_boxes.get(pose.name, pose.name), corners=corners))
        else:
            strays += len(pose.keypoints.names)
    return found, strays


def _owner(objects: Sequence[Box], pose: Box, any_class: bool) -> int | None:
    assert pose.keypoints is not None
    names = set(pose.keypoints.names)
    mine = [i for i, x in enumerate(objects) if pose.group is not None and x.group == pose.group]
    if not mine:
        mine = [
            index
            for index, box in enumerate(objects)
            if _holds(box.corners, pose.corners, _MARGIN if pose.name else 0.02)
            and (any_class or pose.name in ("", box.name))
            and not (box.keypoints and names & set(box.keypoints.names))
        ]
    return min(mine, key=lambda index: _area(objects[index].corners), default=None)


def _holds(outer: Sequence[float], inner: Sequence[float], margin: float) -> bool:
    slack = margin * max(outer[2] - outer[0], outer[3] - outer[1])
    return bool((np.subtract(outer, inner) * (1, 1, -1, -1) <= slack).all())


def _area(corners: Sequence[float]) -> float:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])
