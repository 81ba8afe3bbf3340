"""Builds detectors, and stores one as ``model.safetensors`` with all that rebuilding it needs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from qd4v_core.data.roles import SHUFFLED
from qd4v_core.devices import seed_torch
from qd4v_core.models.loading import absolute_sources
from qd4v_core.runs import MODEL, model_file
from qd4v_core.settings import flatten
from qd4v_core.storage.tensor_files import (
    load_strictly,
    read_tensors,
    rebuilding,
    write_tensors,
)
from qd4v_dense.det.backbone import SPEC_PREFIX
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.checkpoints import completed, load_weights, read_checkpoint
from qd4v_dense.det.task.settings import default_config, set_keys


@dataclass(frozen=True)
class Detector:
    """A trained `QDRCNN`, its config, and `record`: how, and on what, it was fitted."""

    model: QDRCNN
    cfg: CfgNode
    record: dict[str, Any]

    @property
    def classes(self) -> list[str]:
        return list(self.cfg.QD4V.DATA.CLASSES)


def starting_model(cfg: CfgNode) -> QDRCNN:
    seed_torch(cfg.SEED)
    model = QDRCNN(cfg)
    if cfg.MODEL.WEIGHTS:
        path = Path(cfg.MODEL.WEIGHTS)
        load_weights(model, read_checkpoint(path), path)
    return model


def describe_backbone(cfg: CfgNode, model: QDRCNN) -> None:
    """So that the config builds the same network from any folder, and where its files are not."""
    cfg.QD4V.SPEC = SPEC_PREFIX + json.dumps(asdict(model.backbone.spec))
    for key in ("BACKBONE", "BACKBONES", "DETAIL"):
        if named := cfg.QD4V[key]:
            cfg.QD4V[key] = type(named)(absolute_sources(named))


def save_detector(detector: Detector, run: Path) -> None:
    places = ("QD4V.BACKBONE", "QD4V.DETAIL", "MODEL.WEIGHTS", "OUTPUT_DIR")
    config = {**flatten(detector.cfg), **dict.fromkeys(places, ""), "QD4V.BACKBONES": ()}
    header = {"config": config, "record": detector.record}
    write_tensors(run / MODEL, "detector", detector.model.state_dict(), header)


def load_detector(run: Path) -> Detector:
    """Reads that one file: no network, no pickle, and not the run's ``config.yaml``."""
    path, cfg = model_file(run), default_config()
    tensors, header = read_tensors(path, "detector")
    with rebuilding(path, "detector"):
        known = flatten(cfg)  # builds of Detectron2 differ in keys that QDRCNN does not read
        cfg.QD4V.DATA.SPLIT_BY = SHUFFLED  # for a run of the first release, which has no such key
        cfg.QD4V.DATA.EMPTY_IMAGES, cfg.QD4V.DATA.CROWDS = "background", "crowds"  # likewise
        set_keys(cfg, {k: v for k, v in header["config"].items() if k in known}, f"{path} has")
        detector = Detector(QDRCNN(cfg).eval(), cfg, header["record"])
    load_strictly(detector.model, completed(tensors, detector.model), path)
    return detector
