"""Opens a detector's data, from a folder or Detectron2's catalog, and says what it holds."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.datasets.builtin_meta import COCO_PERSON_KEYPOINT_NAMES
from pycocotools.cocoeval import Params

from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.roles import Splitter
from qd4v_core.data.split_records import runs_among
from qd4v_core.errors import InputError, require, some
from qd4v_core.models.loading import files_of_sources
from qd4v_core.progress import log
from qd4v_dense.data.boxes.data import Checked, check_boxes, read_boxes
from qd4v_dense.data.boxes.layouts import BoxData
from qd4v_dense.data.boxes.outlines import is_outlined
from qd4v_dense.data.boxes.poses import has_keypoints, keypoint_names, mirrored_pairs
from qd4v_dense.data.boxes.records import Labelled
from qd4v_dense.det.config import bands_of, read_as_of, sources_of
from qd4v_dense.det.data.registered import REGISTERED, read_registered, registered_classes

_SIGMA = 0.05  # of any keypoint but COCO's own


def open_data(cfg: CfgNode) -> BoxData:
    """That of ``QD4V.DATA.ROOT`` or, if there is none, the registered data sets."""
    settings = cfg.QD4V.DATA
    if settings.ROOT:
        root = Path(settings.ROOT)
        keypoints, read_as = cfg.MODEL.KEYPOINT_ON, read_as_of(cfg)
        patterns = Patterns(settings.IMAGES or None)
        return read_boxes(root, settings.SPLITS, settings.LAYOUT, keypoints, read_as, patterns)
    return read_registered(cfg)


def data_name(cfg: CfgNode) -> str:
    """For messages."""
    return cfg.QD4V.DATA.ROOT or " + ".join(cfg.DATASETS.TRAIN)


def splitter_of(cfg: CfgNode, splits: Mapping[str, Sequence[Any]]) -> Splitter[Any]:
    """A registered data set has no folder, so the one that holds all its images serves."""
    own = cfg.QD4V.DATA
    folders = (item.image.absolute().parent for items in splits.values() for item in items)
    root = folder_of(Path(own.ROOT)) if own.ROOT else Path(os.path.commonpath([*folders] or ["."]))
    earlier = runs_among([*files_of_sources(sources_of(cfg)), cfg.MODEL.WEIGHTS])
    settings = (own.HELD_OUT, cfg.SEED, own.SPLIT_BY, own.GROUPS or None, own.FOLDS)
    return Splitter(root, *settings, earlier=earlier)


def check_labels(cfg: CfgNode, splits: Mapping[str, Sequence[Labelled]]) -> Checked:
    settings = cfg.QD4V.DATA
    keypoints = settings.KEYPOINTS if cfg.MODEL.KEYPOINT_ON else ()
    return check_boxes(
        splits, settings.CLASSES, settings.DRAWN_ON, bands_of(cfg), cfg.MODEL.MASK_ON, keypoints
    )


def describe_labels(cfg: CfgNode, data: BoxData) -> None:
    """Completes `cfg` with the data's classes, its rule and its keypoints."""
    settings, where = cfg.QD4V.DATA, data_name(cfg)
    listed = registered_classes(cfg) if data.layout == REGISTERED else []
    settings.CLASSES = settings.CLASSES or tuple(dict.fromkeys([*listed, *data.class_names()]))
    if not data.class_names() and not settings.CLASSES:
        raise InputError(f"No image in {where} has a box. Add images that have some.")
    settings.RULE = data.rule if settings.RULE == "auto" else settings.RULE
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(settings.CLASSES)

    outlined = any(is_outlined(box) for item in data.items for box in item.boxes)
    posed = keypoint_names(data.items) if cfg.MODEL.KEYPOINT_ON else has_keypoints(data.items)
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
    if cfg.MODEL.KEYPOINT_ON:
        _describe_keypoints(cfg, data.items)


def _describe_keypoints(cfg: CfgNode, items: Sequence[Labelled]) -> None:
    settings = cfg.QD4V.DATA
    names = settings.KEYPOINTS = settings.KEYPOINTS or tuple(keypoint_names(items))
    cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = len(names)
    of_people = Params("keypoints").kpt_oks_sigmas.tolist()
    usual = of_people if tuple(names) == COCO_PERSON_KEYPOINT_NAMES else [_SIGMA] * len(names)
    sigmas = cfg.TEST.KEYPOINT_OKS_SIGMAS or usual
    valid = len(sigmas) == len(names) and all(type(x) is float and x > 0 for x in sigmas)
    expected = f"a positive number for each of {some(names)}"
    require(valid, "TEST.KEYPOINT_OKS_SIGMAS", sigmas, expected)
    cfg.TEST.KEYPOINT_OKS_SIGMAS = list(sigmas)

    pairs = settings.KEYPOINT_PAIRS or mirrored_pairs(items, names)
    if pairs is None and (cfg.INPUT.RANDOM_FLIP != "none" or cfg.QD4V.VERTICAL_FLIP):
        log.info(
            f"Flips are turned off, since nothing says which of the keypoints {some(names)} a "
            "mirror swaps. To flip, set QD4V.DATA.KEYPOINT_PAIRS, as in \"[['left','right']]\". "
            "If none swap, pair any one with itself."
        )
        cfg.INPUT.RANDOM_FLIP, cfg.QD4V.VERTICAL_FLIP = "none", False
    for pair in pairs or ():
        known = isinstance(pair, list | tuple) and len(pair) == 2 and all(x in names for x in pair)
        require(known, "QD4V.DATA.KEYPOINT_PAIRS", pairs, f"pairs of names from {some(names)}")
    settings.KEYPOINT_PAIRS = tuple(list(pair) for pair in pairs or ())
