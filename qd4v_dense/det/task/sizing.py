"""Picks the size at which the plain detectors see images, from the size of their boxes."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.task.settings import Values

_LARGEST = 800  # pixels on the shorter side


def sizes_for_boxes(cfg: CfgNode, truths: Sequence[GroundTruth]) -> Values:
    """The config's sizes, enlarged until three boxes in four reach its smallest anchor."""
    sizes = cfg.INPUT
    anchor = np.min(cfg.MODEL.ANCHOR_GENERATOR.SIZES)
    sides = np.concatenate(
        [
            np.sqrt((x.boxes[:, 2:] - x.boxes[:, :2]).prod(axis=1))
            * min(sizes.MIN_SIZE_TEST / min(x.size), sizes.MAX_SIZE_TEST / max(x.size))
            for x in truths
        ]
    )
    small = float(np.quantile(sides, 0.25))
    own = float(np.median([min(x.size) for x in truths]))
    wanted = min(sizes.MIN_SIZE_TEST * anchor / small, own, _LARGEST)
    factor = max(1, 32 * round(wanted / 32) / sizes.MIN_SIZE_TEST)
    seen_at = round(factor * sizes.MIN_SIZE_TEST)
    log.info(
        f"Images are seen at {seen_at} pixels on the shorter side, where a quarter of the boxes "
        f"are under {factor * small:.0f}. The four INPUT sizes override this."
    )
    if factor * small < anchor / 2 and own > seen_at:
        log.warning("Boxes that small are hard to find. With no config, train-det tiles them.")
    return {
        "INPUT.MIN_SIZE_TRAIN": tuple(round(factor * side) for side in sizes.MIN_SIZE_TRAIN),
        "INPUT.MIN_SIZE_TEST": seen_at,
        "INPUT.MAX_SIZE_TRAIN": round(factor * sizes.MAX_SIZE_TRAIN),
        "INPUT.MAX_SIZE_TEST": round(factor * sizes.MAX_SIZE_TEST),
    }
