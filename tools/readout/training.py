"""``qd4v linear-eval``: check everything, extract, fit, save, score and report."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_pretrain import runs
from qd4v_pretrain.errors import InputError, require, some
from qd4v_pretrain.progress import log
from qd4v_tools.readout.cache import Extractor, check_pictures, fingerprint
from qd4v_tools.readout.data import Roles
from qd4v_tools.readout.evaluation import read_shifted, score_and_report
from qd4v_tools.readout.features import POOLED
from qd4v_tools.readout.finetuning import fine_tune
from qd4v_tools.readout.preparation import Inputs, prepare, write_config
from qd4v_tools.readout.probing import candidates, choose_pooling, probe, require_learnable
from qd4v_tools.readout.scoring import require_scorable
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.store import Readout, save_readout


def fit_readout(settings: Settings, run: Path, *, device: str, overwrite: bool) -> dict[str, Any]:
    inputs = prepare(settings, run, device, overwrite)
    settings, data, where = inputs.settings, inputs.data, str(inputs.source.path)
    roles = data.roles(settings.held_out, settings.seed, where)
    _check_roles(inputs, roles)
    shifted = read_shifted(settings, data.kind, data.names, inputs.metric)
    poolings = candidates(settings, inputs.ensemble, len(data.pictures))
    parts = list(dict.fromkeys(part for pooling in poolings for part in pooling.parts))
    extractor = Extractor(inputs.ensemble, inputs.view, settings, inputs.device)
    prints = extractor.check(data, parts)
    check_pictures([picture for other in shifted.values() for picture in other.pictures])

    with runs.own_run(run, overwrite=overwrite):
        write_config(settings, run)
        _announce(inputs, roles)
        ensemble, rows = inputs.ensemble, (roles.fit, roles.held_out)
        pooling, heads, features = poolings[0], None, {}
        fit: dict[str, Any] = {"method": settings.method, "tried": {}, "refit": False}
        if settings.method != "finetune":
            features = extractor(data, parts, prints)
            pooling, fit["tried"] = choose_pooling(poolings, features, data, rows, inputs.device)
            log.info(f"The heads read {pooling}.")
            heads, probed = probe(
                pooling, features, data, rows, settings, inputs.device, inputs.metric
            )
            fit.update(probed)
        report, reported_rows = data.take(roles.report), roles.report
        if settings.method != "probe":
            sides = (data.take(roles.fit), data.take(roles.held_out))
            ensemble, heads, tuned = fine_tune(
                ensemble, heads, *sides, inputs.view, settings, inputs.device
            )
            fit.update(tuned)
            extractor = Extractor(
                ensemble, inputs.view, replace(settings, cache=None), inputs.device
            )
            features, reported_rows = extractor.of(report, [POOLED]), np.arange(len(roles.report))
        assert heads is not None

        fit.update(features=str(pooling), fusion=settings.fusion_method, protocol=settings.protocol)
        record = {
            "fit": {**fit, "views": settings.views, "fine_tuned": settings.method != "probe"},
            "pictures": {"fit": len(roles.fit), "held_out": len(roles.held_out)},
            "report_fingerprint": fingerprint(report.pictures),
        }
        targets = (data.kind, data.names, inputs.metric)
        readout = Readout(ensemble, inputs.view, pooling, heads, *targets, settings, record)
        save_readout(readout, run)
        predictions = readout.predict(features, reported_rows)
        place = (inputs.source.name, roles.report_split, run)
        return score_and_report(readout, predictions, report, shifted, extractor, *place)


def _check_roles(inputs: Inputs, roles: Roles) -> None:
    data, where, method = inputs.data, str(inputs.source.path), inputs.settings.method
    require_learnable(data, roles.fit, where)
    require_scorable(data.take(roles.report), inputs.metric, where)
    if method != "probe":
        require(data.kind == "classes", "method", method, f"probe for {data.kind}")
        if not len(roles.held_out):
            raise InputError(f"{where} has too few pictures to hold any out. Use method=probe.")
    known = data.targets[np.concatenate([roles.fit, roles.held_out])]
    if data.kind == "classes":
        if unseen := [name for label, name in enumerate(data.names) if label not in known]:
            log.warning(f"Never predicted, as no training picture shows them: {some(unseen)}.")
    elif empty := [x for x, own in zip(data.names, known.T, strict=True) if np.isnan(own).all()]:
        scored = data.targets[roles.report][:, [data.names.index(name) for name in empty]]
        if not np.isnan(scored).all():
            raise InputError(f"No training picture of {where} has {some(empty)}. Label some.")


def _announce(inputs: Inputs, roles: Roles) -> None:
    data, view = inputs.data, inputs.view
    count = len(data.names) // (2 if data.kind == "keypoints" else 1)
    frame = "the centre of each picture" if view.frame == "centre" else "whole pictures"
    log.info(
        f"{count} {data.kind}. Pictures: {len(roles.fit)} to fit, {len(roles.held_out)} held out, "
        f"{len(roles.report)} to report on ({roles.report_split}). The backbone sees {frame} at "
        f"{view.size} px, on {inputs.device}."
    )
