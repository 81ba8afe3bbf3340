"""Opens a detector's data, from a folder or Detectron2's catalog, and says what it holds."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.datasets.builtin_meta import COCO_PERSON_KEYPOINT_NAMES
from pycocotools.cocoeval import Params

from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.decoding.survey import Seen
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.parts import Parts, last_split
from qd4v_core.data.roles import Splitter
from qd4v_core.data.sides import has_sides
from qd4v_core.data.split_records import runs_among
from qd4v_core.errors import InputError, ProblemsError, apart, require, some
from qd4v_core.models.defaults import SAM2
from qd4v_core.models.loading import files_of_sources
from qd4v_core.pipeline import task
from qd4v_core.progress import log, quietly
from qd4v_dense.data.boxes.data import Checked, check_boxes, fingerprint_boxes, read_boxes
from qd4v_dense.data.boxes.layouts import BoxData
from qd4v_dense.data.boxes.outlines import is_outlined
from qd4v_dense.data.boxes.poses import has_keypoints, keypoint_names, mirrored_pairs
from qd4v_dense.data.boxes.records import GroundTruth, Labelled
from qd4v_dense.data.prelabels.origin import class_numbers
from qd4v_dense.det.config import bands_of, read_as_of, sources_of
from qd4v_dense.det.data.registered import REGISTERED, read_registered, registered_classes
from qd4v_dense.det.refining import MASKS, SOURCE
from qd4v_dense.det.task.settings import Values, variant

_FLIP = "INPUT.RANDOM_FLIP"
_FEW = range(6, 40)  # images, of which a held-out part would be too small to fit a fusion
_SIGMA = 0.05  # of any keypoint but COCO's own


@dataclass(frozen=True)
class BoxSet(task.Labelled[Any]):
    """`cfg` has the settings that it is read by, and `rule` is how its own kind of set is scored.

    For training, the images are `GroundTruth`, and `seen` has what decoding showed of each. For a
    stored model they are only listed until they are `read`, and `differences` has the flags by
    which that is not done as in the model's run.
    """

    cfg: CfgNode
    rule: str
    seen: Mapping[Path, Seen] = field(default_factory=dict)
    class_numbers: Mapping[str, str] = field(default_factory=dict)
    differences: task.Options = field(default_factory=dict)

    def fingerprint(self, items: Sequence[GroundTruth]) -> str:
        return fingerprint_boxes(items)

    def can_learn_from(self, items: Sequence[GroundTruth]) -> bool:
        return any(truth.wanted.any() for truth in items)

    def usual_folds(self) -> int:
        """Each fold is a training, so only the smallest sets get them. A val split that would be
        reported on is left for that.
        """
        count = sum(len(items) for name, items in self.splits.items() if name != "test")
        if "train" not in self.splits or last_split(self.splits) == "val" or count not in _FEW:
            return 0
        return self.splitter.possible_folds(self.splits)

    def read(self, candidates: Mapping[str, Sequence[Labelled]]) -> dict[str, list[GroundTruth]]:
        return _check_labels(self.cfg, candidates).truths

    def divide(self) -> Parts[GroundTruth]:
        """With folds nothing is held out at the end, since the fusion is fitted on their finds."""
        parts = super().divide()
        if parts.folds:
            parts = replace(parts, fit=parts.fit + parts.held_out, held_out=[])
        if self.cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
            folds = [_without_empty_images(fold) for fold in parts.folds]
            parts = replace(_without_empty_images(parts), folds=folds)
        return parts


def _without_empty_images(parts: Parts[GroundTruth]) -> Parts[GroundTruth]:
    """Unless all are empty, which is refused later."""
    return replace(parts, fit=[truth for truth in parts.fit if not truth.crowd.all()] or parts.fit)


def list_for_training(
    cfg: CfgNode, given: Collection[str], resumed: task.Resumed | None
) -> tuple[CfgNode, BoxData]:
    """The labels as they are written, and the config with what they say."""
    if resumed is not None and resumed.split_by:
        cfg = variant(cfg, {"QD4V.DATA.SPLIT_BY": resumed.split_by})
    listed = _open_data(cfg)
    with quietly():  # it is done again with the images that pass
        fit = _splitter_of(cfg, listed.splits).divide(listed.splits).fit
    cfg = variant(cfg, _label_values(cfg, listed))
    cfg = variant(cfg, _flips_that_keep_sides(cfg, given))
    images = [item.image for item in fit]
    value_range = settle_range(images, bands_of(cfg), resumed.settings if resumed else None)
    return variant(cfg, {"QD4V.DATA.VALUE_RANGE": value_range or ()}), listed


def read_for_training(cfg: CfgNode, listed: BoxData) -> BoxSet:
    """Decodes every image, inside `all_at_once`."""
    with apart() as problems:
        checked = _check_labels(cfg, listed.splits)
    if problems:  # they have been passed on, and dividing the other images would add false ones
        raise ProblemsError([])
    splitter = _splitter_of(cfg, listed.splits)
    if root := cfg.QD4V.DATA.ROOT:
        cfg = variant(cfg, {"QD4V.DATA.ROOT": Path(root).resolve()})
    seen = {image.path: image for split in checked.seen.values() for image in split}
    name = Path(data_name(cfg)).name
    return BoxSet(
        name, checked.truths, splitter, cfg, listed.rule, seen, class_numbers(listed.items)
    )


def list_for_scoring(cfg: CfgNode, folder: Path | None, flags: task.Options) -> BoxSet:
    """A stored model's own data, or that in `folder`."""
    stored = cfg.QD4V.DATA
    values: Values = {}
    if folder is not None:  # which may be laid out another way
        values["QD4V.DATA.ROOT"] = folder.resolve()
        values["QD4V.DATA.SPLITS"] = SPLITS
        values["QD4V.DATA.LAYOUT"] = "auto"
        values["QD4V.DATA.IMAGES"] = (
            Patterns(stored.IMAGES).if_found(folder_of(folder)).images or ""
        )
    values.update({f"QD4V.DATA.{flag.upper()}": value for flag, value in flags.items()})
    cfg = variant(cfg, values)
    now = {flag: cfg.QD4V.DATA[flag.upper()] for flag in ("drawn_on", "bands", "images")}
    differences = {
        flag: value
        for flag, value in now.items()
        if flag in flags and value != stored[flag.upper()]
    }
    listed = _open_data(cfg)
    splitter = _splitter_of(cfg, listed.splits)
    name = Path(data_name(cfg)).name
    return BoxSet(name, listed.splits, splitter, cfg, listed.rule, differences=differences)


def _open_data(cfg: CfgNode) -> BoxData:
    """That of ``QD4V.DATA.ROOT`` or, if there is none, the registered data sets."""
    settings = cfg.QD4V.DATA
    if not settings.ROOT:
        return read_registered(cfg)
    return read_boxes(
        Path(settings.ROOT),
        settings.SPLITS,
        settings.LAYOUT,
        cfg.MODEL.KEYPOINT_ON,
        read_as_of(cfg),
        Patterns(settings.IMAGES or None),
    )


def data_name(cfg: CfgNode) -> str:
    """For messages."""
    return cfg.QD4V.DATA.ROOT or " + ".join(cfg.DATASETS.TRAIN)


def _splitter_of(cfg: CfgNode, splits: Mapping[str, Sequence[Any]]) -> Splitter[Any]:
    """A registered data set has no folder, so the one that holds all its images serves."""
    own = cfg.QD4V.DATA
    folders = (item.image.absolute().parent for items in splits.values() for item in items)
    root = folder_of(Path(own.ROOT)) if own.ROOT else Path(os.path.commonpath([*folders] or ["."]))
    earlier = runs_among([*files_of_sources(sources_of(cfg)), cfg.MODEL.WEIGHTS])
    settings = (own.HELD_OUT, cfg.SEED, own.SPLIT_BY, own.GROUPS or None, own.FOLDS)
    return Splitter(root, *settings, earlier=earlier)


def _check_labels(cfg: CfgNode, splits: Mapping[str, Sequence[Labelled]]) -> Checked:
    settings = cfg.QD4V.DATA
    keypoints = settings.KEYPOINTS if cfg.MODEL.KEYPOINT_ON else ()
    return check_boxes(
        splits, settings.CLASSES, settings.DRAWN_ON, bands_of(cfg), cfg.MODEL.MASK_ON, keypoints
    )


def _label_values(cfg: CfgNode, data: BoxData) -> Values:
    """The data's classes, its rule and its keypoints."""
    settings, where = cfg.QD4V.DATA, data_name(cfg)
    listed = registered_classes(cfg) if data.layout == REGISTERED else []
    classes = settings.CLASSES or tuple(dict.fromkeys([*listed, *data.class_names()]))
    if not classes:
        raise InputError(f"No image in {where} has a box. Add images that have some.")

    outlined = any(is_outlined(box) for item in data.items for box in item.boxes)
    posed = keypoint_names(data.items) if cfg.MODEL.KEYPOINT_ON else has_keypoints(data.items)
    from_boxes: Values = {MASKS: False}
    was_chosen = cfg.QD4V.REFINER.MASKS and not cfg.MODEL.MASK_ON  # as a run's own config has it
    if was_chosen or (cfg.MODEL.MASK_ON and not outlined):
        from_boxes = _masks_from_boxes(cfg)
        cfg = variant(cfg, from_boxes)
        log.info("No outlines are learnt, so the masks will be SAM 2's. They cannot be scored.")
    for key, found, what, use in (
        ("MASK_ON", outlined, "outlines", "instance masks"),
        ("KEYPOINT_ON", posed, "keypoints", "keypoints"),
    ):
        if cfg.MODEL[key] and not found:
            raise InputError(
                f"MODEL.{key} is on, but no object in {where} has {what}. Turn it off, or export "
                f"the {what} from COCO, YOLO, LabelMe or CVAT."
            )
        if found and not cfg.MODEL[key]:
            log.info(f"The data has {what}, which are not used. For {use}, add MODEL.{key} True.")
    return {
        **from_boxes,
        "QD4V.DATA.CLASSES": classes,
        "QD4V.DATA.RULE": data.rule if settings.RULE == "auto" else settings.RULE,
        "MODEL.ROI_HEADS.NUM_CLASSES": len(classes),
        **(_keypoint_values(cfg, data.items) if cfg.MODEL.KEYPOINT_ON else {}),
    }


def _masks_from_boxes(cfg: CfgNode) -> Values:
    """There is nothing for mask heads to learn, so the refiner stands in for them."""
    own = cfg.QD4V.REFINER
    source = own.SOURCE if own.SOURCE or own.SPEC else SAM2
    return {"MODEL.MASK_ON": False, MASKS: True, SOURCE: source}


def _keypoint_values(cfg: CfgNode, items: Sequence[Labelled]) -> Values:
    names = cfg.QD4V.DATA.KEYPOINTS or tuple(keypoint_names(items))
    of_people = Params("keypoints").kpt_oks_sigmas.tolist()
    usual = of_people if tuple(names) == COCO_PERSON_KEYPOINT_NAMES else [_SIGMA] * len(names)
    sigmas = cfg.TEST.KEYPOINT_OKS_SIGMAS or usual
    valid = len(sigmas) == len(names) and all(type(x) is float and x > 0 for x in sigmas)
    expected = f"a positive number for each of {some(names)}"
    require(valid, "TEST.KEYPOINT_OKS_SIGMAS", sigmas, expected)

    pairs = cfg.QD4V.DATA.KEYPOINT_PAIRS or mirrored_pairs(items, names)
    for pair in pairs or ():
        known = isinstance(pair, list | tuple) and len(pair) == 2 and all(x in names for x in pair)
        require(known, "QD4V.DATA.KEYPOINT_PAIRS", pairs, f"pairs of names from {some(names)}")
    values = {
        "QD4V.DATA.KEYPOINTS": names,
        "QD4V.DATA.KEYPOINT_PAIRS": [list(pair) for pair in pairs or ()],
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": len(names),
        "TEST.KEYPOINT_OKS_SIGMAS": sigmas,
    }
    if pairs is None and (cfg.INPUT.RANDOM_FLIP != "none" or cfg.QD4V.VERTICAL_FLIP):
        log.info(
            f"Flips are turned off, since nothing says which of the keypoints {some(names)} a "
            "mirror swaps. To flip, set QD4V.DATA.KEYPOINT_PAIRS, as in \"[['left','right']]\". "
            "If none swap, pair any one with itself."
        )
        values.update({_FLIP: "none", "QD4V.VERTICAL_FLIP": False})
    return values


def _flips_that_keep_sides(cfg: CfgNode, given: Collection[str]) -> Values:
    """A mirrored left hand would be taught as a left one. Only the user's own flips stay."""
    if not has_sides(cfg.QD4V.DATA.CLASSES):
        return {}
    cause = "A mirror would exchange classes whose names say left or right"
    flip = cfg.INPUT.RANDOM_FLIP
    if _FLIP not in given and flip != "none":
        flip = "none"
        log.info(f"{cause}, so images are not mirrored. {_FLIP} overrides this.")
    if flip != "none" or cfg.QD4V.VERTICAL_FLIP:
        log.warning(f"{cause}, and yet the config sets {_FLIP} or QD4V.VERTICAL_FLIP.")
    return {_FLIP: flip}
