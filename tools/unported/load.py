"""Predictors and graphs of the tasks that the table does not have yet."""

from pathlib import Path
from typing import Any


def predictor(run: Path, kind: str, device: Any, flags: Any) -> Any:
    from importlib import import_module

    from qd4v_core.isolation import own_random_numbers

    where = {
        "readout": "qd4v_tools.readout.prediction",
        "detector": "qd4v_dense.det.task.predictor",
    }
    module = import_module(where.get(kind, "qd4v_dense.pixels.task.predictor"))
    with own_random_numbers():
        model = _load(run, kind)
        if kind == "readout":
            return module.Predictor(model, device)
        if kind == "detector":
            return module.Predictor(model, device, flags)
        model.model.to(device)
        return _adapted(
            model, module.Predictor(model, flags.get("tile"), flags.get("whole_scenes"))
        )


def _load(run: Path, kind: str) -> Any:
    from pkgutil import resolve_name

    where = {"readout": "qd4v_tools.readout.store", "detector": "qd4v_dense.det.task.store"}
    return resolve_name(f"{where.get(kind, 'qd4v_dense.pixels.task.store')}:load_{kind}")(run)


def _adapted(segmenter: Any, old: Any) -> Any:
    from qd4v_dense.data.prelabels.origin import origin_of
    from qd4v_dense.data.sizing import Sizing
    from qd4v_dense.inference.segmenters import Segmenting

    step = old.size_step or {}
    sizing = Sizing(**step["learnt"]) if step.get("learnt") else None
    origin = origin_of(segmenter.cfg.dataset.root, segmenter.record)
    new: Any = Segmenting(old.labels, old.bands, origin, sizing, step.get("max_side"))
    vars(new).update({**vars(old), "segment": old._segment, "batch_size": old.batch_size})
    return new


def exportable(run: Path, kind: str, flags: Any) -> Any:
    from pkgutil import resolve_name

    if kind == "readout":
        return resolve_name("qd4v_tools.readout.export:ExportedReadout")(_load(run, kind))
    if kind == "detector":
        return resolve_name("qd4v_dense.det.task.export:ExportedDetector")(_load(run, kind), flags)
    make = resolve_name("qd4v_dense.pixels.task.export:ExportedSegmenter")
    old = make(run, flags.get("whole_scenes"))
    old.predictor = _adapted(old.segmenter, old.predictor)
    old.metadata = old.predictor.metadata()
    return old
