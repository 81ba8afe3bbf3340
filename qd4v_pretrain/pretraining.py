"""``qd4v pretrain``: check everything, train, save, measure and report."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from qd4v_pretrain import runs
from qd4v_pretrain.checkpoint import load_ensemble, save_ensemble
from qd4v_pretrain.devices import choose_device, seed_torch
from qd4v_pretrain.engine import train_members
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.folders import PictureFolder, read_folder
from qd4v_pretrain.images import check_each, read_picture
from qd4v_pretrain.measures import measure_invariance, measure_quality
from qd4v_pretrain.network import Ensemble, output_names
from qd4v_pretrain.progress import log
from qd4v_pretrain.recipe import Recipe
from qd4v_pretrain.reports import report

_COLLAPSED = 0.05


def pretrain_ensemble(
    recipe: Recipe, work_dir: Path, *, device: str, overwrite: bool
) -> dict[str, Any]:
    chosen_device = choose_device(device)
    if recipe.data is None or recipe.backbone is None:
        missing = "data" if recipe.data is None else "backbone"
        raise InputError(f"No {missing} is named. Pass --{missing}, or set it in the config.")
    seed_torch(recipe.seed)
    ensemble = load_ensemble(recipe.backbone)
    folder = read_folder(Path(recipe.data), ensemble.spec.num_classes)
    if recipe.objective == "supervised" and folder.why_unlabelled:
        raise InputError(
            f"The supervised objective needs labels of the backbone's classes, but "
            f"{folder.why_unlabelled}. Use objective=distill, which needs none."
        )
    inputs = [Path(recipe.backbone), Path(recipe.backbone, runs.ENSEMBLE)]
    runs.check_free(work_dir, overwrite=overwrite, inputs=inputs)
    paths = sorted({*folder.train.paths, *folder.report.paths})
    check_each(paths, read_picture, "Checking pictures")

    with runs.own_run(work_dir, overwrite=overwrite) as run:
        recipe = replace(recipe, data=str(Path(recipe.data).resolve()))
        runs.write_text(run / "config.yaml", OmegaConf.to_yaml(asdict(recipe)))
        if ensemble.spec.num_members:
            log.warning(f"{recipe.backbone} has members already. New ones start from its baseline.")
        log.info(
            f"Training {recipe.members} members of {ensemble.spec.origin} on {chosen_device}: "
            f"{recipe.objective} objective, {len(folder.train.paths)} pictures, "
            f"{recipe.steps} steps of {recipe.batch_size} at {recipe.size} px."
        )
        with (run / "steps.jsonl").open("w", buffering=1) as steps:
            for terms in train_members(ensemble, folder.train, recipe, chosen_device):
                steps.write(json.dumps(terms) + "\n")
        # A checkpoint gets passed around, so it carries no path of this machine.
        stored = {k: v for k, v in asdict(recipe).items() if k not in ("data", "backbone")}
        ensemble.spec = replace(ensemble.spec, recipe=stored)
        save_ensemble(ensemble, run / runs.ENSEMBLE)
        return _measure_and_report(ensemble, folder, recipe, run)


def _measure_and_report(
    ensemble: Ensemble, folder: PictureFolder, recipe: Recipe, run: Path
) -> dict[str, Any]:
    if folder.why_unlabelled:
        log.info(f"No top-1 is reported, since {folder.why_unlabelled}.")
    quality = measure_quality(ensemble, folder.report)
    invariance = measure_invariance(ensemble, folder.report, recipe.size)
    invariance["range"] = np.ptp(invariance["centred"][:-1], axis=0).tolist()
    if recipe.members > 1 and recipe.diversity != "none" and max(invariance["range"]) < _COLLAPSED:
        log.warning(
            f"The members hardly differ: no centred invariance varies by {_COLLAPSED}. "
            "Raise the setting steps, rate or diversity_weight."
        )
    names = output_names(recipe.members)
    *members, baseline, fused = quality["top1"] or [None] * (len(names) + 1)
    metrics = {
        "task": "pretraining",
        "split": folder.report_split,
        "metric": "top1",
        "fused": fused,
        "baseline": baseline,
        "members": members,
        "weights": [1 / len(names)] * len(names),
        "classes": folder.classes,
        "outputs": names,
        "agreement": quality["agreement"],
        "invariance": invariance,
        "backbone": ensemble.spec.origin,
    }
    metrics = runs.write_metrics(run, metrics)
    report(run, metrics, "qd4v_pretrain")
    log.info(f"Ensemble: {run / runs.ENSEMBLE}")
    return metrics
