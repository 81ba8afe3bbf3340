"""Fits a readout by its method, on features that are extracted once."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from qd4v_core.data.parts import Parts
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import log
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.examples import Examples
from qd4v_tools.readout.finetuning import fine_tune
from qd4v_tools.readout.model import Readout
from qd4v_tools.readout.probing import Probe, candidates


def fit_readout(
    start: Readout, data: Examples, parts: Parts[int], resources: Resources[Tensor]
) -> Readout:
    """Of several processes, all extract features, and the first fits."""
    settings = start.settings
    fit: dict[str, Any] = {"method": settings.method, "tried": {}, "refit": False}
    readout = replace(start, record={"fit": fit, "report_labels": data.reported_labels})
    if settings.method != "finetune":
        readout = _probed(readout, data, parts, resources)
    if settings.method != "probe":
        data.features.clear()  # they are those of the frozen backbone
        readout = fine_tune(
            readout, data.whole.take(parts.fit), data.whole.take(parts.held_out), resources
        )
    fit.update(
        features=str(readout.pooling),
        fusion=settings.fusion_method,
        protocol=settings.protocol,
        view=readout.view.frame,
        crops=data.whole.crops,
        views=settings.views,
        fine_tuned=settings.method != "probe",
    )
    return readout


def _probed(
    readout: Readout, data: Examples, parts: Parts[int], resources: Resources[Tensor]
) -> Readout:
    settings, processes = readout.settings, resources.processes
    poolings = candidates(settings, readout.ensemble, len(data.rows))
    wanted = list(dict.fromkeys(part for pooling in poolings for part in pooling.parts))
    cache = FeatureCache(readout.ensemble, readout.view, settings, processes)
    if not data.features:
        data.features.update(cache.get(data.whole, wanted, data.contents))
    is_final = settings.method == "probe" and not resources.fold
    if processes.main:
        probe = Probe(data.whole, data.features, settings, data.metric, processes.device)
        pooling, tried = probe.choose_pooling(poolings, parts.fit, parts.held_out)
        if not resources.fold:
            log.info(f"The heads read {pooling}.")
        heads, fitted = probe.fit(pooling, parts.fit, parts.held_out)
        readout = replace(readout, pooling=pooling, heads=heads)
        readout.record["fit"].update(tried=tried, **fitted)
        if is_final:
            curve = probe.learning_curve(pooling, int(heads.weights.argmax()), parts, data.splitter)
            readout.record["learning_curve"] = curve
    if is_final:
        # The report needs these, but only the first process makes it, and all can help here.
        chosen = processes.collect(readout.pooling)[0]
        for other in data.shifted.values():
            other.features.update(cache.of(other.whole, chosen.parts))
    return readout
