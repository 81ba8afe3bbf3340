"""A detector with only some of another's branches."""

import torch

from qd4v_core.pipeline.task import Options
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.settings import variant
from qd4v_dense.det.task.store import Detector


def keep_detectors(whole: Detector, subset: Options) -> Detector:
    """Of a stored detector, and one of the subsets that were fitted with its fusion."""
    old, names = whole.model, subset["branches"]
    kept = [old.backbone.branch_names.index(name) for name in names]
    cfg = variant(whole.cfg, {"QD4V.BRANCHES": ",".join(names).replace(" ", "")})
    model = QDRCNN(cfg).eval()
    model.backbone.extractor.copy_weights(old.backbone.extractor)
    for detector, index in zip(model.detectors, kept, strict=True):
        detector.load_state_dict(old.detectors[index].state_dict())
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
    return Detector(model, cfg, {**whole.record, "fit": fit})
