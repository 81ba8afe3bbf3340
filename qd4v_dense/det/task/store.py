"""A detector, how it is stored and read, and the smaller one that pruning makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.pipeline.task import Files, Options, Record, Stored
from qd4v_core.progress import log
from qd4v_core.settings import flatten
from qd4v_core.storage import checkpoints
from qd4v_core.storage.tensor_files import describe_faults, find_faults, load_strictly
from qd4v_core.storage.upgrades import upgraded_detector_tensors
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.refining import NO_REFINER
from qd4v_dense.det.task.settings import default_config, variant

# A model file is complete in itself, and so names none of the files that it was made from.
_NO_FILES = {
    "QD4V.BACKBONE": "",
    "QD4V.BACKBONES": (),
    "QD4V.DETAIL": "",
    "QD4V.REFINER.SOURCE": "",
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


def read_checkpoint(path: Path) -> dict[str, Any]:
    return checkpoints.read_checkpoint(path, "train-det", known_by="fusion.weights")


def load_weights(model: QDRCNN, stored: Mapping[str, Tensor], path: Path) -> None:
    """Strictly, where Detectron2 would only warn. Either of the two may lack a refiner."""
    tensors = upgraded_detector_tensors(stored, model.state_dict())
    if model.refiner is None or "refiner.settings" not in tensors:
        tensors = {name: x for name, x in tensors.items() if not name.startswith("refiner.")}
        tensors |= {k: x for k, x in model.state_dict().items() if k.startswith("refiner.")}
    if faults := find_faults(model.state_dict(), tensors):
        raise InputError(
            f"{path} does not fit this detector: {describe_faults(faults)}. Pass its run's "
            "config.yaml as the config, and data with the classes that it was trained on."
        )
    model.load_state_dict(tensors)


def config_files(detector: Detector) -> Files:
    return {"config.yaml": detector.cfg.dump(allow_unicode=True)}


def store_detector(detector: Detector) -> Stored:
    """For us, and as a checkpoint for Detectron2's own tools."""
    tensors = detector.model.state_dict()
    checkpoint = {"qd4v": {"format": checkpoints.FORMAT}, **detector.training, "model": tensors}
    header = {"config": {**flatten(detector.cfg), **_NO_FILES}}
    files = {runs.D2_MODEL: checkpoints.encode_checkpoint(checkpoint), **config_files(detector)}
    return Stored(tensors, header, files)


def restore_detector(stored: Stored, path: Path) -> Detector:
    defaults = default_config()
    known = flatten(defaults)  # builds of Detectron2 differ in keys that QDRCNN does not read
    values = {key: value for key, value in stored.header["config"].items() if key in known}
    cfg = variant(defaults, values, f"{path} has")
    model = QDRCNN(cfg).eval()
    load_strictly(model, upgraded_detector_tensors(stored.tensors, model.state_dict()), path)
    return Detector(model, cfg, stored.header["record"])


def keep_detectors(whole: Detector, subset: Options) -> Detector:
    """Of a stored detector, and one of the subsets that were fitted with its fusion."""
    old, names = whole.model, subset["branches"]
    kept = [old.backbone.branch_names.index(name) for name in names]
    cfg = variant(whole.cfg, {"QD4V.BRANCHES": ",".join(names).replace(" ", "")})
    model = QDRCNN(variant(cfg, NO_REFINER)).eval()
    model.backbone.extractor.copy_weights(old.backbone.extractor)
    for detector, index in zip(model.detectors, kept, strict=True):
        detector.load_state_dict(old.detectors[index].state_dict())
    model.refiner = old.refiner
    if model.quantiser is not None and old.quantiser is not None:
        model.quantiser.copy_from(old.quantiser)
    state = model.fusion.state_dict()
    state |= {name: torch.tensor(subset[name]) for name in state if name in subset}
    state |= {"overlap": old.fusion.overlap, "calibration": old.fusion.calibration[kept]}
    model.fusion.load_state_dict(state)

    fit = {
        **whole.record["fit"],
        "calibration": model.fusion.calibration.tolist(),
        **{key: subset[key] for key in ("threshold", "class_calibration") if key in subset},
    }
    if "refiner" in fit:
        fit["refiner"] = {**fit["refiner"], "threshold_before": fit["threshold"]}
        if fit["refiner"]["box_weight"]:  # it calibrates the scores again
            fit["threshold"] = whole.record["fit"]["threshold"]
    return Detector(model, cfg, {**whole.record, "fit": fit})


def without_refiner(detector: Detector) -> Detector:
    """It changes the `detector`'s own network, and says what is lost."""
    fit = dict(detector.record["fit"])
    refiner, detector.model.refiner = detector.model.refiner, None
    if refiner is not None:
        record = fit.pop("refiner")
        for kind, after in record["after"].items():
            gain = after - record["before"][kind]
            log.info(f"SAM 2 is left out. It added {gain:.1f} {kind} AP on the held-out images.")
        if refiner.gives_masks:
            log.warning("The masks were SAM 2's, so this file gives only boxes.")
        fit["threshold"] = record["threshold_before"]
    cfg = variant(detector.cfg, NO_REFINER)
    return Detector(detector.model, cfg, {**detector.record, "fit": fit})
