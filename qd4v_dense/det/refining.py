"""Builds the refiner that a config describes."""

import json

from detectron2.config import CfgNode

from qd4v_dense.boxes.refiner import Refiner
from qd4v_dense.boxes.sam import Sam
from qd4v_dense.det.backbone import SPEC_PREFIX

SOURCE, MASKS, SPEC = (f"QD4V.REFINER.{name}" for name in ("SOURCE", "MASKS", "SPEC"))
NO_REFINER = {SOURCE: "", SPEC: ""}


def build_refiner(cfg: CfgNode) -> Refiner | None:
    """As with the backbone, one whose weights are loaded later is built from its ``SPEC``."""
    own = cfg.QD4V.REFINER
    if own.SPEC and (cfg.MODEL.WEIGHTS or not own.SOURCE):
        sam = Sam(json.loads(own.SPEC.removeprefix(SPEC_PREFIX)))
    elif own.SOURCE:
        sam = Sam.load(own.SOURCE)
    else:
        return None
    return Refiner(sam, own.SCALE, own.MASKS)
