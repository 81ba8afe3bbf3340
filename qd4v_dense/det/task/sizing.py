"""Picks the size at which the default detectors see images, from the size of their boxes."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from qd4v_core.progress import log
from qd4v_dense.data.boxes.records import GroundTruth

_LARGEST = 800  # pixels on the shorter side


def fit_size(cfg: CfgNode, truths: Sequence[GroundTruth]) -> None:
    """Enlarges the config's sizes until three boxes in four reach its smallest anchor."""
    sizes, anchor = cfg.INPUT, np.min(cfg.MODEL.ANCHOR_GENERATOR.SIZES)
    sides = np.concatenate(
        [
            np.sqrt((x.boxes[:, 2:] - x.boxes[:, :2]).prod(axis=1))
            * min(sizes.MIN_SIZE_TEST / min(x.size), sizes.MAX_SIZE_TEST / max(x.size))
            for x in truths
        ]
    )
    small, usual = float(np.quantile(sides, 0.25)), sizes.MIN_SIZE_TEST
    own = float(np.median([min(x.size) for x in truths]))
    wanted = min(usual * anchor / small, own, _LARGEST)
    factor = max(1, 32 * round(wanted / 32) / usual)
    sizes.MIN_SIZE_TRAIN = tuple(round(factor * side) for side in sizes.MIN_SIZE_TRAIN)
    for key in ("MIN_SIZE_TEST", "MAX_SIZE_TRAIN", "MAX_SIZE_TEST"):
        sizes[key] = round(factor * sizes[key])
    log.info(
        f"Images are seen at {sizes.MIN_SIZE_TEST} pixels on the shorter side, where a quarter "
        f"of the boxes are under {factor * small:.0f}. The four INPUT sizes override this."
    )
    if factor * small < anchor / 2 and own > sizes.MIN_SIZE_TEST:
        log.warning("Boxes that small are hard to find. Add --preset default, which tiles them.")
