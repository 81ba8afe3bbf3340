"""What a data set holds, for each kind of task, as the training commands' own readers find it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from qd4v_core.data.decoding.bands import Bands, as_settings, bands_in, in_range
from qd4v_core.data.decoding.images import read_image
from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.decoding.survey import Seen, check_each, look_at
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import Tree, folder_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.labels.unread import name_unread
from qd4v_core.data.roles import Splitter
from qd4v_core.data.split_records import BY_NAME
from qd4v_core.errors import InputError, NoLabelsError, apart, report_problems, some
from qd4v_core.progress import log, quietly
from qd4v_dense.data.boxes.data import broken_labels, check_boxes, read_boxes, require_trainable
from qd4v_dense.data.boxes.outlines import is_outlined
from qd4v_dense.data.boxes.poses import keypoint_names, mirrored_pairs
from qd4v_dense.data.boxes.read_as import AUTO, ReadAs
from qd4v_dense.data.boxes.records import RECTANGLES, GroundTruth, Labelled
from qd4v_dense.data.masks import data as masks
from qd4v_dense.data.masks.drawing import default_palette, legend_of
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Found, Pair
from qd4v_dense.data.masks.overlays import overlay, overlay_legend

T = TypeVar("T")
Example = tuple[str, Callable[[], Image.Image]]  # a caption, and how to draw it
SIDE = 360
_EXAMPLES = 8  # of each split


@dataclass(frozen=True)
class Contents:
    """`counts` are by split, with one for each of `classes`, in the `unit` that it names."""

    task: str
    seen: Mapping[str, Sequence[Seen]]
    examples: Mapping[str, Sequence[Example]]
    classes: Sequence[str] = ()
    counts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    unit: str = ""
    legend: Mapping[str, str | None] = field(default_factory=dict)


@contextmanager
def _as_training_would() -> Iterator[None]:
    """What training refuses is a problem, and the rest of the report is still made."""
    try:
        yield
    except InputError as error:
        report_problems("Training would refuse this data:", [str(error)])


def open_masks(settings: Mapping[str, Any], or_boxes: bool) -> Found:
    """With `or_boxes`, shapes that are all rectangles are left to detection."""
    found = masks.layout_of(settings).read()
    drawn_in = (pair.shapes for pairs in found.splits.values() for pair in pairs)
    kinds = {box.drawn for x in drawn_in if isinstance(x, Labelled) for box in x.boxes}
    if or_boxes and kinds & {*RECTANGLES} and kinds <= {*RECTANGLES, "stroke"}:
        raise NoLabelsError
    return found


def of_segmentation(settings: Mapping[str, Any], or_boxes: bool = False) -> Contents:
    found = open_masks(settings, or_boxes)
    images = {split: [pair.image for pair in pairs] for split, pairs in found.splits.items()}
    bands = _in_training_range(images, bands_in(settings))
    settings = {**settings, **as_settings(bands)}
    labels, census = masks.examine(found, found.splits, settings, images=True)
    pixels = {split: masks.class_pixels(labels, census, split)[:-1] for split in census.passed}
    with _as_training_would():
        if "train" in found.splits:
            masks.require_trainable(labels, census.regrouped(found.parts().by_role()))
        else:
            masks.require_labelled(labels, census)
    examples = {
        split: [
            (pair.image.name, partial(_draw_mask, pair, labels, bands)) for pair in _some(pairs)
        ]
        for split, pairs in census.passed.items()
    }
    counts = {split: own.tolist() for split, own in pixels.items()}
    legend = overlay_legend(labels.classes, labels.palette)
    return Contents("segmentation", census.seen, examples, labels.classes, counts, "pixels", legend)


def _draw_mask(pair: Pair, labels: Labels, bands: Bands | None) -> Image.Image:
    image = _small(read_image(pair.image, bands))
    return overlay(image, labels.read(pair), labels.palette, labels.classes)


def of_detection(
    root: Path,
    patterns: Patterns,
    layout: str,
    drawn_on: str,
    bands: Bands | None,
    read_as: ReadAs = AUTO,
) -> Contents:
    """With any outlines and keypoints."""
    posed = bool(keypoint_names(_posed(root, patterns, layout, read_as)))
    data = read_boxes(root, layout=layout, keypoints=posed, read_as=read_as, patterns=patterns)
    names = data.class_names()
    keypoints = keypoint_names(data.items)
    outlined = any(is_outlined(box) for item in data.items for box in item.boxes)
    images = {split: [item.image for item in items] for split, items in data.splits.items()}
    bands = _in_training_range(images, bands)
    checked = check_boxes(data.splits, names, drawn_on, bands, outlined, keypoints)
    if outlined:
        log.info("The objects have outlines. For instance masks, train with MODEL.MASK_ON True.")
    if keypoints:
        pairs = mirrored_pairs(data.items, keypoints)
        swapped = some([" and ".join(pair) for pair in pairs or ()]) or "none"
        log.info(
            f"The keypoints are {some(keypoints, 20)}, and MODEL.KEYPOINT_ON True trains on them. "
            + ("Nothing says which a flip swaps." if pairs is None else f"A flip swaps {swapped}.")
        )
    counts, examples = {}, {}
    for split, truths in checked.truths.items():
        classes = np.concatenate([truth.classes[~truth.crowd] for truth in truths])
        counts[split] = np.bincount(classes, minlength=len(names)).tolist()
        examples[split] = [
            (x.image.name, partial(_draw_boxes, x, names, bands)) for x in _some(truths)
        ]
    empty = [name for name, own in checked.truths.items() if not any(x.wanted.any() for x in own)]
    report_problems(f"These splits of {root} have no box to find. Add some:", empty)
    with _as_training_would():
        if "train" in checked.truths and not empty:
            boxes = {
                split: [replace(truth, masks=None, keypoints=None) for truth in truths]
                for split, truths in checked.truths.items()
            }
            require_trainable(Splitter[GroundTruth](folder_of(root)).divide(boxes), root)
    legend = legend_of(names, default_palette(len(names)))
    return Contents("detection", checked.seen, examples, names, counts, "boxes", legend)


def check_keypoints(root: Path, patterns: Patterns, with_outlines: bool) -> None:
    """COCO's, for the tasks that read such a file in another way, or not at all."""
    report_problems(
        "These labels cannot be used:", broken_labels(_posed(root, patterns, "coco"), with_outlines)
    )


def _posed(root: Path, patterns: Patterns, layout: str, read_as: ReadAs = AUTO) -> list[Labelled]:
    """A first look, whose remarks and problems are left to the real reading."""
    items = []
    with quietly(), apart() as problems:
        with suppress(InputError):
            items = read_boxes(root, SPLITS, layout, True, read_as, patterns).items
        problems.clear()
    return items


def _draw_boxes(truth: GroundTruth, names: Sequence[str], bands: Bands | None) -> Image.Image:
    from qd4v_dense.boxes.drawing import draw_truth

    return draw_truth(_small(read_image(truth.image, bands)), truth, names)


def of_readout(
    text: str,
    patterns: Patterns,
    targets: Sequence[str],
    task: str,
    drawn_on: str,
    bands: Bands | None,
) -> Contents:
    from qd4v_tools.readout.cache import files_of
    from qd4v_tools.readout.data import requirements
    from qd4v_tools.readout.data.dataset import METRICS
    from qd4v_tools.readout.data.sources import Source
    from qd4v_tools.readout.report import draw_labels
    from qd4v_tools.readout.settings import Settings

    source = Source.parse(text)
    data = source.read(targets, task, drawn_on, bands, patterns=patterns)
    images = {x: files_of(data.take(data.rows(x)).images) for x in SPLITS}
    bands = _in_training_range(images, bands)
    data = data.with_bands(bands)
    parts = {x: data.take(rows) for x in SPLITS if len(rows := data.rows(x))}
    with _as_training_would():
        if "train" in parts:
            roles = data.parts(source.path, Settings())
            metric = data.metric or METRICS[data.kind][0]
            requirements.require_trainable(data, roles, metric, str(source.path))
    if data.kind == "keypoints" and source.known_as is None and not _is_leeds(source.path):
        log.info(
            "These keypoints are read as linear-eval does. For train-det, pass --task detection."
        )
    seen = _look_at({split: files_of(part.images) for split, part in parts.items()}, bands)
    counts, examples = {}, {}
    for split, part in parts.items():
        if data.kind == "classes":
            counts[split] = np.bincount(part.targets, minlength=len(data.names)).tolist()
        else:
            counts[split] = np.isfinite(part.targets).sum(axis=0).tolist()
        examples[split] = [draw_labels(part, row) for row in _some(range(len(part.images)))]
    task = "classification" if data.kind == "classes" else "regression"
    unit = "images" if data.kind == "classes" else "values"
    return Contents(task, seen, examples, data.names, counts, unit)


def _is_leeds(path: Path) -> bool:
    return path.suffix == ".mat" or any(path.glob("joints.mat")) or any(path.glob("*/joints.mat"))


def of_images(tree: Tree, bands: Bands | None, asked: bool) -> Contents:
    """Unless pre-training was `asked` for, no reader has taken any label file that is there."""
    from qd4v_pretrain.data.folders import read_folder
    from qd4v_tools.divisions import find_divisions

    if not tree.images():
        raise InputError(f"{tree.root} holds no images. Pass the folder that holds the data.")
    if not asked:
        name_unread(tree, ())
    # By name, so that near-duplicates stay in, to be checked and listed.
    divisions = partial(find_divisions, seed=0)
    folder = read_folder(
        tree.root, 0, find_divisions=divisions, split_by=BY_NAME, patterns=tree.patterns
    )
    splits = {"train": folder.train.paths, folder.report_split: folder.report.paths}
    bands = _in_training_range(splits, bands)
    examples = {
        split: [(path.name, partial(read_image, path, bands)) for path in _some(paths)]
        for split, paths in splits.items()
    }
    return Contents("pretraining", _look_at(splits, bands), examples)


def _in_training_range(splits: Mapping[str, Sequence[Path]], bands: Bands | None) -> Bands | None:
    training = splits.get("train") or [path for paths in splits.values() for path in paths]
    return in_range(bands, settle_range(training, bands))


def _look_at(splits: Mapping[str, Sequence[Path]], bands: Bands | None) -> dict[str, list[Seen]]:
    items = [(split, path) for split, paths in splits.items() for path in paths]
    found = defaultdict(list)
    for (split, _), seen in check_each(items, lambda x: look_at(x[1], bands), "Checking images"):
        found[split].append(seen)
    return dict(found)


def _some(items: Sequence[T]) -> list[T]:
    spots = np.linspace(0, len(items) - 1, min(_EXAMPLES, len(items))).round().astype(int)
    return [items[spot] for spot in spots]


def _small(image: Image.Image) -> Image.Image:
    image.thumbnail((SIDE, SIDE))
    return image
