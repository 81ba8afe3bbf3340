"""``qd4v linear-eval``: check everything, extract, fit, save, score and report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qd4v_core import runs
from qd4v_core.data.decoding.survey import check_images
from qd4v_core.data.learnt import write_without_score
from qd4v_core.data.roles import Parts
from qd4v_core.errors import InputError, all_at_once, require, some
from qd4v_core.progress import log, quietly
from qd4v_core.storage.checkpoints import STATE
from qd4v_core.storage.tensor_files import checksum, read_tensors
from qd4v_tools.readout.cache import FeatureCache, files_of, fingerprint_images
from qd4v_tools.readout.data.requirements import differ, require_trainable
from qd4v_tools.readout.evaluation import (
    DATA_DIGEST,
    data_digest,
    labels_digest,
    read_shifted,
    score_and_report,
)
from qd4v_tools.readout.features import POOLED
from qd4v_tools.readout.finetuning import KIND, FineTuning
from qd4v_tools.readout.intervals import groups_in
from qd4v_tools.readout.preparation import ReadoutSetup, prepare, write_config
from qd4v_tools.readout.probing import candidates, choose_pooling, probe
from qd4v_tools.readout.review.folds import cross_validate, describe_folds, learning_curve
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.store import Readout, load_readout, save_readout


def fit_readout(
    settings: Settings, run: Path, *, device: str, overwrite: bool, resume: bool
) -> dict[str, Any]:
    """A probe resumes from the cache of features, and fine-tuning from its last whole epoch."""
    flags = {"overwrite": overwrite, "resume": resume}
    with all_at_once():
        setup = prepare(settings, run, "linear-eval", device, **flags)
        settings, data = setup.settings, setup.data
        if settings.folds is None:
            settings.folds = _usual_folds(setup)
        splitter = data.splitter(setup.source.path, settings)
        roles = splitter.divide(data.by_split())
        _check_roles(setup, roles)
        shifted = read_shifted(settings, data.kind, data.names, setup.metric, data.crops)
        poolings = candidates(settings, setup.ensemble, len(data.images))
        parts = list(dict.fromkeys(part for pooling in poolings for part in pooling.parts))
        cache = FeatureCache(setup.ensemble, setup.view, settings, setup.device)
        prints = cache.check(data, roles.kept_apart())
        others = [x for other in shifted.values() for x in files_of(other.images)]
        check_images(others, settings.bands_in_range)
    identity = {
        DATA_DIGEST: data_digest(data, prints.splits),
        "the backbone's checksum": checksum(setup.ensemble.state_dict(), {}),
    }
    if resume and (run / STATE).is_file():
        runs.require_same(run, read_tensors(run / STATE, KIND)[1]["identity"], identity, ())
    elif resume and (run / runs.MODEL).is_file():
        runs.require_same(run, load_readout(run).record["identity"], identity, ())

    with runs.own_run(run, "linear-eval", **flags):
        splitter.record(roles).write(run)
        write_config(settings, run)
        _announce(setup, roles)
        ensemble, rows = setup.ensemble, (np.array(roles.fit), np.array(roles.held_out, int))
        pooling, heads, features = poolings[0], None, {}
        fit: dict[str, Any] = {"method": settings.method, "tried": {}, "refit": False}
        record: dict[str, Any] = {}
        if settings.method != "finetune":
            features = cache(data, parts, prints)
            pooling, fit["tried"] = choose_pooling(poolings, features, data, rows, setup.device)
            log.info(f"The heads read {pooling}.")
            heads, probed = probe(
                pooling, features, data, rows, settings, setup.device, setup.metric
            )
            fit.update(probed)
            if settings.method == "probe":
                heaviest = int(heads.weights.argmax())
                record["learning_curve"] = learning_curve(setup, pooling, features, roles, heaviest)
        if roles.folds:
            out_of_fold = cross_validate(setup, poolings, features, roles.folds)
            record["cross_validation"] = describe_folds(setup, out_of_fold, roles)
            record["folds"] = 0 if roles.report else len(roles.folds)
        report, reported_rows = data.take(roles.report or roles.out_of_fold), roles.report
        own = report if roles.report else data.take(data.rows(data.last_split))
        if settings.method != "probe":
            sides = (data.take(roles.fit), data.take(roles.held_out))
            tuning = FineTuning(*sides, setup.view, settings, setup.device)
            ensemble, heads, tuned = tuning.run(ensemble, heads, run, identity)
            fit.update(tuned)
            cache = FeatureCache(ensemble, setup.view, replace(settings, cache=None), setup.device)
            features, reported_rows = cache.of(report, [POOLED]), list(range(len(roles.report)))
        assert heads is not None

        fit.update(features=str(pooling), fusion=settings.fusion_method, protocol=settings.protocol)
        fit.update(view=setup.view.frame, crops=data.crops)
        record |= {
            "fit": {**fit, "views": settings.views, "fine_tuned": settings.method != "probe"},
            "pictures": {"fit": len(roles.fit), "held_out": len(roles.held_out)},
            "twins_left_out": len(roles.left_out),
            "report_fingerprint": fingerprint_images(own.images),
            "report_labels": labels_digest(report, shifted),
            "identity": identity,
        }
        targets = (data.kind, data.names, setup.metric)
        readout = Readout(ensemble, setup.view, pooling, heads, *targets, settings, record)
        save_readout(readout, run)
        if not (roles.report or roles.folds):
            runs.remove_checkpoints(run)
            task = "classification" if data.kind == "classes" else "regression"
            return write_without_score(run, task, setup.metric, data.names, record)
        predictions = readout.predict(features, reported_rows) if roles.report else out_of_fold
        place = (setup.source.name, roles.report_split, run)
        groups = groups_in(report, setup.source.path, settings)
        metrics = score_and_report(readout, predictions, report, groups, shifted, cache, *place)
        runs.remove_checkpoints(run)
        return metrics


def _usual_folds(setup: ReadoutSetup) -> int:
    """A probe's folds are cheap, so a small set gets some, if each has something to learn."""
    splitter, found = setup.data.splitter(setup.source.path, setup.settings), setup.data.by_split()
    if setup.settings.method != "probe" or not (folds := splitter.usual_folds(found)):
        return 0
    with quietly():
        roles = replace(splitter, folds=folds).divide(found)
    if not all(differ(setup.data, fold.fit) for fold in roles.folds):
        return 0
    log.info(f"So few images are scored in {folds} folds. --folds 0 is quicker, and less sure.")
    return folds


def _check_roles(setup: ReadoutSetup, roles: Parts[int]) -> None:
    data, where, method = setup.data, str(setup.source.path), setup.settings.method
    require_trainable(data, roles, setup.metric, where)
    if method != "probe":
        require(data.kind == "classes", "method", method, f"probe for {data.kind}")
        if not len(roles.held_out):
            raise InputError(f"{where} has too few images to hold any out. Use method=probe.")
    known = data.targets[roles.fit + roles.held_out]
    classes = data.names if data.kind == "classes" else []
    if unseen := [name for label, name in enumerate(classes) if label not in known]:
        log.warning(f"Never predicted, as no training image shows them: {some(unseen)}.")


def _announce(setup: ReadoutSetup, roles: Parts[int]) -> None:
    data, view = setup.data, setup.view
    count = len(data.names) // (2 if data.kind == "keypoints" else 1)
    frame = "the centre of each image" if view.frame == "centre" else "whole images"
    log.info(
        f"{count} {data.kind}. {roles} "
        f"The backbone sees {frame} at {view.size} px, on {setup.device}."
    )
