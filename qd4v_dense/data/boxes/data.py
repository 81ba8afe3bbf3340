"""Opens a detection data set in any supported layout, and checks its boxes against its images."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.data.decoding.frames import Frame, find_frame
from qd4v_core.data.decoding.survey import Seen, check_each, look_at
from qd4v_core.data.finding.patterns import NO_PATTERNS, Patterns
from qd4v_core.data.finding.tree import Tree
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.data.labels.unread import name_unread, no_labels
from qd4v_core.data.limits import require_classes
from qd4v_core.data.parts import Parts
from qd4v_core.errors import InputError, NoLabelsError, did_you_mean, report_problems, some
from qd4v_core.progress import log
from qd4v_dense.data.boxes import outlines
from qd4v_dense.data.boxes.layouts import FORMATS, TAGGED, BoxData, read_annotations
from qd4v_dense.data.boxes.objects import as_objects
from qd4v_dense.data.boxes.poses import advice_on_points, points_of
from qd4v_dense.data.boxes.read_as import AUTO, ReadAs
from qd4v_dense.data.boxes.records import Box, GroundTruth, Labelled, Pose, log_remarks
from qd4v_dense.data.boxes.run_lengths import EMPTY, Bitmap

_CLIPPED = "Boxes clipped at the edge"
NO_OUTLINE = "Objects with no outline, which serve as boxes only"
NO_PIXEL = "Outlines that enclose no pixel, whose objects serve as boxes only"
BEYOND_THE_IMAGE = "Keypoints outside the image, taken as not labelled"
BEYOND_THE_BOX = "Keypoints outside their object's box, where no head can put them"
_WARNINGS = (NO_OUTLINE, NO_PIXEL, BEYOND_THE_BOX)


@dataclass(frozen=True)
class Checked:
    truths: dict[str, list[GroundTruth]]
    seen: dict[str, list[Seen]]


def read_boxes(
    root: Path,
    wanted: Sequence[str] = SPLITS,
    layout: str = "auto",
    keypoints: bool = False,
    read_as: ReadAs = AUTO,
    patterns: Patterns = NO_PATTERNS,
) -> BoxData:
    tree = Tree.around(root, patterns)
    keys = [x for x in FORMATS if layout in ("auto", x)]
    data = read_annotations(tree, root, keys, wanted, keypoints=keypoints, read_as=read_as)
    if data is None:
        asked = "" if layout == "auto" else f" in the layout {layout}"
        raise no_labels(
            tree,
            f"{root} holds no boxes{asked}. Expected are "
            "VOC's XML, YOLO's text, CVAT's XML, a CSV file of boxes, or the JSON of COCO, "
            "LabelMe, VIA or Label Studio. Pass the folder above them as --data, or export them "
            "in one of these.",
        )
    drawn = data.items
    data = as_objects(data, keypoints, read_as.crowds)
    if data.layout in TAGGED and drawn and not data.class_names():
        source = next(item.source for item in drawn if item.has_file)
        lack = f"{source} and its like have no boxes or areas."
        if advice := advice_on_points(drawn):
            raise InputError(f"{lack} {advice}")
        advice = "For their tags, use linear-eval" if any(x.tags for x in drawn) else "Draw some"
        raise NoLabelsError(f"{lack} {advice}.")
    if root.is_dir():
        name_unread(tree, data.files)
    names = data.class_names()
    require_classes(len(names), "detection", root)
    spellings = Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        log.warning(f"These differ only in their capitals, and are kept apart: {some(alike)}.")
    return data


def check_boxes(
    splits: Mapping[str, Sequence[Labelled]],
    classes: Sequence[str],
    drawn_on: str = "auto",
    bands: Bands | None = None,
    masks: bool = False,
    keypoints: Sequence[str] = (),
) -> Checked:
    """Decodes every image. Boxes are turned upright and clipped, and empty ones are dropped.

    Outlines are read if `masks` are wanted, and the `keypoints` of these names.
    """
    items = [(name, item) for name, split in splits.items() for item in split]
    numbers = {name: number for number, name in enumerate(classes)}
    strangers = {b.name: x.source for _, x in items for b in x.boxes if b.name not in numbers}
    report_problems(
        f"These classes are not among the detector's ({some(classes, 20)}). Rename them:",
        [f"{path}: '{name}'.{did_you_mean(name, classes)}" for name, path in strangers.items()],
    )

    def check(entry: tuple[str, Labelled]) -> tuple[Seen, GroundTruth, Counter[str]]:
        seen = look_at(entry[1].image, bands)
        return seen, *_check(entry[1], seen.size, numbers, drawn_on, masks, keypoints)

    checked = Checked(defaultdict(list), defaultdict(list))
    remarks: dict[str, list[Path]] = defaultdict(list)
    for (name, item), (seen, truth, counts) in check_each(items, check, "Checking images"):
        checked.truths[name].append(truth)
        checked.seen[name].append(seen)
        for remark in counts.elements():
            remarks[remark].append(item.image)
    log_remarks(dict(sorted(remarks.items())), _WARNINGS)
    if len(remarks[_CLIPPED]) > max(10, sum(len(item.boxes) for _, item in items) / 3):
        log.warning(
            "So many boxes pass the edge that their format may be wrong: COCO's is x, y, width and "
            "height. `qd4v check` draws them."
        )
    return Checked(dict(checked.truths), dict(checked.seen))


def require_boxes(truths: Sequence[GroundTruth], which: str) -> None:
    if not any(truth.wanted.any() for truth in truths):
        raise InputError(f"{which} have no box to find. Add images that have some.")
    for kind, key, what in (
        ("mask", "MASK_ON", "outline"),
        ("keypoint", "KEYPOINT_ON", "keypoint"),
    ):
        if kind in truths[0].kinds and not any(x.wanted_for(kind).any() for x in truths):
            raise InputError(
                f"{which} have no {what}, and MODEL.{key} is on. Label some, or turn it off."
            )


def require_trainable(parts: Parts[GroundTruth], root: object) -> None:
    """All that training asks of the parts, so `qd4v check` asks it too."""
    for role, truths in parts.by_role().items():
        require_boxes(truths, f"The {len(truths)} {role} images of {root}")
    for number, fold in enumerate(parts.folds, 1):
        require_boxes(fold.fit, f"The {len(fold.fit)} training images of fold {number} of {root}")


def fingerprint_boxes(truths: Sequence[GroundTruth]) -> str:
    labels = (x for own in truths for x in (own.boxes, own.classes, own.difficult, own.crowd))
    masks = (repr([[*x[:4], *x.counts] for x in own.masks]) for own in truths if own.masks)
    keypoints = (own.keypoints for own in truths if own.keypoints is not None)
    return fingerprint([fingerprint(x.image for x in truths), *labels, *masks, *keypoints])


def _check(
    item: Labelled,
    size: tuple[int, int],
    numbers: Mapping[str, int],
    drawn_on: str,
    masks: bool,
    keypoints: Sequence[str],
) -> tuple[GroundTruth, Counter[str]]:
    known = [box for box in item.boxes if box.name in numbers]
    corners = np.array([box.corners for box in known], dtype=np.float64).reshape(-1, 4)
    if not (np.abs(corners) < 1e9).all():
        raise InputError(f"{item.source}: a box of {item.image.name} is not finite. Correct it.")
    frame = find_frame(item.image, item.source, item.size, drawn_on) if known else Frame(size)
    if known:
        corners = _upright(corners, item, frame)
    inside = corners.clip(0, size * 2)
    kept = (inside[:, 2:] > inside[:, :2]).all(axis=1)
    counts = Counter(
        {
            "Boxes dropped for having no area": int((~kept).sum()),
            # A pixel's worth is only a tool that counts from 0, or its rounding.
            _CLIPPED: int((np.abs(inside - corners)[kept] > 1).any(axis=1).sum()),
            "Images with no box": int(not kept.any()),
        }
    )
    boxes = [box for box, keep in zip(known, kept, strict=True) if keep]
    truth = GroundTruth(
        item.image,
        size,
        inside[kept],
        np.array([numbers[box.name] for box in boxes], dtype=np.int64),
        np.array([box.difficult for box in boxes], dtype=bool),
        np.array([box.crowd for box in boxes], dtype=bool),
    )
    if masks:
        truth = replace(truth, masks=_masks_of(item, boxes, frame, counts))
    if keypoints:
        points = _keypoints_of(item, boxes, truth.boxes, frame, keypoints, counts)
        areas = np.array([box.area for box in boxes], dtype=float)
        own = (truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(axis=1)
        truth = replace(truth, keypoints=points, areas=np.where(areas > 0, areas, own))
    return truth, counts


def _upright(corners: np.ndarray, item: Labelled, frame: Frame) -> np.ndarray:
    if item.relative:  # such files keep about six digits
        corners = (corners * (frame.size * 2)).round(2)
    elif corners.max() <= 1 and (corners % 1).any():
        raise InputError(
            f"{item.source}: the boxes of {item.image.name} lie within one pixel, so they may be "
            "fractions of its size. Write them in pixels."
        )
    ends = frame.points(corners.reshape(-1, 2, 2))
    # A turn exchanges a box's ends. One that had no area must not gain some.
    proper = (corners[:, 2:] > corners[:, :2]).all(axis=1, keepdims=True)
    return np.hstack([ends.min(axis=1), np.where(proper, ends.max(axis=1), ends.min(axis=1))])


def _masks_of(
    item: Labelled, boxes: Sequence[Box], frame: Frame, counts: Counter[str]
) -> list[Bitmap]:
    masks = []
    for box in boxes:
        mask = EMPTY
        if outlined := outlines.is_outlined(box):
            with _naming(item, box, "outline"):
                mask = outlines.paint_outline(box.outline, frame.size, item.relative)
        if not mask.width:
            counts[NO_PIXEL if outlined else NO_OUTLINE] += 1
        masks.append(outlines.upright(mask, frame))
    return masks


def _keypoints_of(
    item: Labelled,
    boxes: Sequence[Box],
    corners: np.ndarray,
    frame: Frame,
    names: Sequence[str],
    counts: Counter[str],
) -> np.ndarray:
    """(boxes, names, 3). `corners` are the boxes' in the upright image."""
    found = np.zeros((len(boxes), len(names), 3))
    for row, box in zip(found, boxes, strict=True):
        if box.keypoints:
            with _naming(item, box, "list of keypoints"):
                for name, point in zip(box.keypoints.names, points_of(box.keypoints), strict=True):
                    if name not in names:
                        raise ValueError(f"'{name}' is not among the keypoints {some(names)}")
                    row[list(names).index(name)] = point
    points = frame.points(found[..., :2] * (frame.size if item.relative else 1))
    labelled = found[..., 2] > 0
    inside = labelled & ((points >= 0) & (points <= frame.upright)).all(axis=2)
    counts[BEYOND_THE_IMAGE] += int((labelled & ~inside).sum())
    slack = 0.1 * (corners[:, None, 2:] - corners[:, None, :2])
    beyond = (points < corners[:, None, :2] - slack) | (points > corners[:, None, 2:] + slack)
    counts[BEYOND_THE_BOX] += int((inside & beyond.any(axis=2)).sum())
    return np.concatenate([points, found[..., 2:]], axis=2) * inside[..., None]


def broken_labels(items: Sequence[Labelled], with_outlines: bool) -> list[str]:
    """What can be told without the images."""
    problems = []
    for item, box in ((own, x) for own in items for x in own.boxes):
        try:
            with _naming(item, box, "list of keypoints"):
                points_of(box.keypoints or Pose([], []))
            if with_outlines and item.size and outlines.is_outlined(box):
                with _naming(item, box, "outline"):
                    outlines.paint_outline(box.outline, item.size, item.relative)
        except InputError as error:
            problems.append(str(error))
    return problems


@contextmanager
def _naming(item: Labelled, box: Box, what: str) -> Iterator[None]:
    try:
        yield
    except outlines.FAULTS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{item.source}: a '{box.name}' of {item.image.name} has a broken {what} ({cause}). "
            "Correct or remove it."
        ) from None
