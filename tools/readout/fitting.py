"""Fits a readout by its method, on features that are extracted once, and predicts with it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qd4v_core.data.parts import Parts
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.task import Resources
from qd4v_core.progress import log
from qd4v_tools.readout.cache import FeatureCache
from qd4v_tools.readout.curve import learning_curve
from qd4v_tools.readout.examples import Examples
from qd4v_tools.readout.finetuning import FineTuning
from qd4v_tools.readout.probing import Probe, candidates
from qd4v_tools.readout.store import Readout


def cache_for(readout: Readout, data: Examples, device: torch.device) -> FeatureCache:
    return FeatureCache(readout.ensemble, readout.view, data.settings, device)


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
        train, held_out = data.whole.take(parts.fit), data.whole.take(parts.held_out)
        tuning = FineTuning(train, held_out, readout.view, settings, resources.device)
        ensemble, heads, chosen = tuning.run(readout.ensemble, readout.heads.own, resources)
        readout = replace(readout, ensemble=ensemble, heads=heads)
        fit.update(chosen)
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


def predict_rows(
    readout: Readout, data: Examples, rows: Sequence[int], processes: Processes
) -> Tensor:
    """(branches + 1, rows, K). All processes but the first get no rows."""
    if data.features and not processes.main:
        return torch.empty(0, 0, 0)
    if data.features:
        return readout.predict(data.features, rows)
    cache = cache_for(readout, data, processes.device)
    return readout.predict(cache.of(data.whole.take(rows), readout.pooling.parts, processes))


def _probed(
    readout: Readout, data: Examples, parts: Parts[int], resources: Resources[Tensor]
) -> Readout:
    settings, processes = readout.settings, resources.processes
    cache = cache_for(readout, data, processes.device)
    poolings = candidates(settings, readout.ensemble, len(data.rows))
    wanted = list(dict.fromkeys(part for pooling in poolings for part in pooling.parts))
    if not data.features:
        data.features.update(cache.get(data.whole, wanted, data.contents, processes))
    if processes.main:
        probe = Probe(data.whole, data.features, settings, data.metric, processes.device)
        pooling, tried = probe.choose_pooling(poolings, parts.fit, parts.held_out)
        if not resources.fold:
            log.info(f"The heads read {pooling}.")
        heads, fitted = probe.fit(pooling, parts.fit, parts.held_out)
        readout = replace(readout, pooling=pooling, heads=heads)
        readout.record["fit"].update(tried=tried, **fitted)
    if settings.method != "probe" or resources.fold:
        return readout
    if processes.main:
        heaviest = int(heads.weights.argmax())
        curve = learning_curve(probe, pooling, heaviest, parts, data.splitter)
        readout.record["learning_curve"] = curve
    # Now, as only the first process makes the report that needs them.
    read = processes.collect(readout.pooling)[0].parts
    for other in data.shifted.values():
        other.features.update(cache.of(other.whole, read, processes))
    return readout
