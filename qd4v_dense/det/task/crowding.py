"""How many boxes a detector may give for one image."""

import math
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from qd4v_core.progress import log
from qd4v_dense.boxes.matching import COCO_MOST
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.task.settings import Values

CAP = "TEST.DETECTIONS_PER_IMAGE"
_ROOM = 1.5  # for images that are more crowded than any so far, and for false boxes
_LARGEST = 2000  # fusing takes memory that grows with the square of this


def raised_cap(cfg: CfgNode, most: int) -> Values:
    """Above Detectron2's usual one, and the proposals with it, if `most` boxes need more."""
    if cfg.TEST.DETECTIONS_PER_IMAGE != COCO_MOST or _ROOM * most <= COCO_MOST:
        return {}
    cap = min(100 * math.ceil(_ROOM * most / 100), _LARGEST)
    log.info(
        f"An image has {most} boxes, so the detector gives up to {cap} for each. "
        f"{CAP} overrides this."
    )
    return {
        CAP: cap,
        "MODEL.RPN.PRE_NMS_TOPK_TEST": max(cfg.MODEL.RPN.PRE_NMS_TOPK_TEST, 4 * cap),
        "MODEL.RPN.POST_NMS_TOPK_TEST": max(cfg.MODEL.RPN.POST_NMS_TOPK_TEST, 2 * cap),
    }


def most_at_once(cfg: CfgNode, truth: GroundTruth) -> int:
    """The boxes in the image or, if it is cut, in its fullest tile."""
    if not (tiling := tiling_of(cfg)).cuts(truth.size):
        return int(truth.wanted.sum())
    tiles = np.array([tile.box for tile in tiling.tiles(truth.size) if not tile.level])[:, None]
    centres = truth.boxes[truth.wanted].reshape(-1, 2, 2).mean(axis=1)
    return int(((tiles[..., :2] <= centres) & (centres < tiles[..., 2:])).all(axis=2).sum(1).max())


def warn_of_cap(cfg: CfgNode, truths: Sequence[GroundTruth]) -> None:
    cap = cfg.TEST.DETECTIONS_PER_IMAGE
    if crowded := [truth for truth in truths if most_at_once(cfg, truth) > cap]:
        log.warning(
            f"{len(crowded)} images, such as {crowded[0].image.name}, have more boxes than the "
            f"{cap} that the detector gives for one, which lowers its AP. Train with a higher "
            f"{CAP}, or cut the images into tiles."
        )
