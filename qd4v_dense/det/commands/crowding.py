"""How many boxes a detector may give for one image."""

import math
from collections.abc import Sequence

from detectron2.config import CfgNode

from qd4v_dense.boxes.matching import COCO_MOST
from qd4v_dense.data.boxes.records import GroundTruth, Labelled
from qd4v_pretrain.core.progress import log

CAP = "TEST.DETECTIONS_PER_IMAGE"
_ROOM = 1.5  # for images that are more crowded than any so far, and for false boxes
_LARGEST = 2000  # fusing takes memory that grows with the square of this


def fit_cap(cfg: CfgNode, items: Sequence[Labelled]) -> None:
    """Raises Detectron2's usual cap, and the proposals with it, if `items` need more."""
    most = max(len(item.boxes) for item in items)
    if cfg.TEST.DETECTIONS_PER_IMAGE == COCO_MOST < most:
        cap = cfg.TEST.DETECTIONS_PER_IMAGE = min(100 * math.ceil(_ROOM * most / 100), _LARGEST)
        for key, times in (("PRE_NMS_TOPK_TEST", 4), ("POST_NMS_TOPK_TEST", 2)):
            cfg.MODEL.RPN[key] = max(cfg.MODEL.RPN[key], times * cap)
        log.info(
            f"An image has {most} boxes, so the detector gives up to {cap} for each. "
            f"{CAP} overrides this."
        )


def warn_of_cap(cfg: CfgNode, truths: Sequence[GroundTruth]) -> None:
    cap = cfg.TEST.DETECTIONS_PER_IMAGE
    if crowded := [truth for truth in truths if truth.wanted.sum() > cap]:
        log.warning(
            f"{len(crowded)} images, such as {crowded[0].image.name}, have more boxes than the "
            f"{cap} that the detector gives for one, which lowers its AP. Train with a higher "
            f"{CAP}, or cut the images into tiles."
        )
