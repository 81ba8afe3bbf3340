"""A detector, and how it is stored with all that rebuilding it needs."""

from dataclasses import dataclass, field
from pathlib import Path

from detectron2.config import CfgNode

from qd4v_core import runs
from qd4v_core.pipeline.task import Options, Record, Stored
from qd4v_core.settings import flatten
from qd4v_core.storage.checkpoints import FORMAT, encode_checkpoint
from qd4v_core.storage.tensor_files import load_strictly
from qd4v_core.storage.upgrades import upgraded_detector_tensors
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.settings import default_config, variant

# A model file is complete in itself, and so names none of the files that it was made from.
_NO_FILES = {
    "QD4V.BACKBONE": "",
    "QD4V.BACKBONES": (),
    "QD4V.DETAIL": "",
    "MODEL.WEIGHTS": "",
    "OUTPUT_DIR": "",
}


@dataclass(frozen=True)
class Detector:
    """A `QDRCNN`, its frozen config, and `record`: how, and on what, it was fitted.

    One that is resumed has so many iterations `done` in the checkpoint `resume_from`. One that has
    just been fitted has the `training` state of its last checkpoint, from which it can go on.
    """

    model: QDRCNN
    cfg: CfgNode
    record: Record = field(default_factory=dict)
    resume_from: Path | None = None
    done: int = 0
    training: Options = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        return list(self.cfg.QD4V.DATA.CLASSES)


def store_detector(detector: Detector) -> Stored:
    """For us, and as a checkpoint for Detectron2's own tools."""
    tensors = detector.model.state_dict()
    checkpoint = {"qd4v": {"format": FORMAT}, **detector.training, "model": tensors}
    header = {"config": {**flatten(detector.cfg), **_NO_FILES}}
    return Stored(tensors, header, {runs.D2_MODEL: encode_checkpoint(checkpoint)})


def restore_detector(stored: Stored, path: Path) -> Detector:
    defaults = default_config()
    known = flatten(defaults)  # builds of Detectron2 differ in keys that QDRCNN does not read
    values = {key: value for key, value in stored.header["config"].items() if key in known}
    cfg = variant(defaults, values, f"{path} has")
    model = QDRCNN(cfg).eval()
    load_strictly(model, upgraded_detector_tensors(stored.tensors, model.state_dict()), path)
    return Detector(model, cfg, stored.header["record"])
