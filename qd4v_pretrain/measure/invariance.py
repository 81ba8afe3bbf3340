"""``qd4v invariance``, and the same account of an ensemble at the end of pre-training."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from qd4v_core import runs
from qd4v_core.data.decoding.bands import in_range
from qd4v_core.data.decoding.run_range import settle_range
from qd4v_core.data.decoding.survey import check_images
from qd4v_core.data.learnt import names_under, seen_by
from qd4v_core.data.selection import FindDivisions
from qd4v_core.data.split_records import SplitRecord, records_of, runs_among
from qd4v_core.devices import choose_device, seed_torch
from qd4v_core.models.ensemble import Ensemble, Spec, branch_names
from qd4v_core.models.loading import load_ensemble
from qd4v_core.progress import log
from qd4v_core.reporting.reports import inline_png, report, write_metrics
from qd4v_core.settings import setting
from qd4v_core.storage.ownership import Folder
from qd4v_core.storage.upgrades import upgraded_recipe
from qd4v_core.storage.work_dirs import check_free, own_run
from qd4v_pretrain.augment.transforms import PUBLISHED, RADAR, Transform, read_transforms
from qd4v_pretrain.data.folders import ImageFolder, read_folder
from qd4v_pretrain.measure import plots
from qd4v_pretrain.measure.gauge import Gauge
from qd4v_pretrain.measure.targets import read_targets

INVARIANCE_FORMAT = 2
_COLLAPSED = 0.05
_FEWEST_UNSEEN = 4  # images


@dataclass(frozen=True)
class Survey:
    """What to measure. Left as None, these come from the ensemble."""

    images: int = setting(128, ge=4, why=", to be centred")
    size: int | None = setting(None, ge=32)
    transforms: list[str] | None = None
    seed: int = 0
    bands: Sequence[int] | None = None

    def size_for(self, ensemble: Ensemble) -> int:
        """The backbone's own, at which it will be used, even if the members trained on less."""
        spec = ensemble.spec
        return self.size or max(spec.preprocessing.size, spec.recipe.get("size", 0))

    def transforms_for(self, ensemble: Ensemble) -> list[Transform]:
        if self.transforms is not None:
            return read_transforms(self.transforms)
        trained = read_transforms(ensemble.spec.recipe.get("transforms", PUBLISHED))
        names = {transform.name for transform in trained}
        return trained + [other for other in read_transforms(RADAR) if other.name not in names]


def survey_backbone(
    data: Path,
    backbone: str,
    work_dir: Path,
    survey: Survey,
    *,
    device: str,
    overwrite: bool,
    find_divisions: FindDivisions | None = None,
) -> dict[str, Any]:
    chosen_device = choose_device(device)
    seed_torch(survey.seed)
    ensemble = load_ensemble(backbone)
    survey.transforms_for(ensemble)
    classes = ensemble.spec.num_classes
    folder = read_folder(data, classes, need_train=False, find_divisions=find_divisions)
    value_range = settle_range(folder.train.paths or folder.report.paths, survey.bands)
    folder = folder.with_bands(in_range(survey.bands, value_range))
    check_free(work_dir, "invariance", overwrite=overwrite, inputs=[backbone])
    check_images(folder.report.paths, folder.report.bands)
    with own_run(work_dir, "invariance", overwrite=overwrite) as run:
        config = {"data": str(data.resolve()), "backbone": backbone, **asdict(survey)}
        run.write("config.yaml", OmegaConf.to_yaml(config))
        earlier = runs_among([backbone])
        return describe(ensemble, folder, survey, chosen_device, run, "invariance", (), earlier)


def _less_learnt(folder: ImageFolder, earlier: Sequence[str]) -> ImageFolder:
    """No top-1 comes from images that this run or those learnt from."""
    report = folder.report
    if report.labels is not None and folder.report_is_learnt:
        why = "the members have learnt from these images"
        return replace(folder, report=replace(report, labels=None), why_unlabelled=why)
    if report.labels is None or not (records := records_of(earlier)):
        return folder
    names = names_under(folder.root, report.paths)
    present = [*names, *names_under(folder.root, folder.train.paths)]
    files = dict(zip(names, report.paths, strict=True))
    seen = seen_by(records.values(), folder.root, files, present)
    rows = [row for row, name in enumerate(names) if name not in seen]
    if len(rows) < min(_FEWEST_UNSEEN, len(names)):
        why = f"{earlier[0]} has learnt from these images"
        return replace(folder, report=replace(report, labels=None), why_unlabelled=why)
    paths, labels = [report.paths[row] for row in rows], [report.labels[row] for row in rows]
    return replace(folder, report=replace(report, paths=paths, labels=labels))


def describe(
    ensemble: Ensemble,
    folder: ImageFolder,
    survey: Survey,
    device: torch.device,
    run: Folder,
    task: str,
    steps: Sequence[dict[str, float]] = (),
    earlier: Sequence[str] = (),
) -> dict[str, Any]:
    """Measure, and write the scores, the plot and the report.

    The ensemble comes from the `earlier` runs.
    """
    folder = _less_learnt(folder, earlier)
    spec, names = ensemble.spec, branch_names(ensemble.spec.num_members)
    if folder.why_unlabelled:
        log.info(f"No top-1 is reported, since {folder.why_unlabelled}.")
    gauge = Gauge(ensemble, survey.size_for(ensemble), device)
    quality = gauge.quality(folder.report)
    transforms = survey.transforms_for(ensemble)
    invariance = gauge.invariance(folder.report, transforms, survey.images, survey.seed)
    centred = invariance["centred"]
    invariance["range"] = np.ptp(centred[:-1] or centred, axis=0).tolist()

    warnings = _collapses(np.array(centred[:-1]), ensemble.spec)
    for warning in warnings:
        log.warning(warning)
    *members, baseline, fused = quality["top1"] or [None] * (len(names) + 1)
    metrics = {
        "task": task,
        "split": folder.report_split,
        "metric": "top1",
        "fused": fused,
        "baseline": baseline,
        "members": members,
        "weights": [1 / len(names)] * len(names),
        "classes": folder.classes,
        "branches": names,
        "licences": {spec.origin: spec.licence},
        "agreement": quality["agreement"] or [None] * (len(names) + 1),
        "invariance": invariance,
        "targets": _targets(ensemble),
        "warnings": warnings,
        "backbone": spec.origin,
        "ensemble": spec.label,
        "data": folder.name,
    }
    record = {"format": INVARIANCE_FORMAT, "branches": names, **invariance}
    run.write(runs.INVARIANCE, json.dumps(record, indent=2) + "\n")
    radar = plots.radar(invariance, names)
    run.write(runs.RADAR, radar)
    learnt = folder.train.paths if task == "pretraining" else []
    fit = names_under(folder.root, learnt)
    reported = names_under(folder.root, folder.report.paths)
    splits = SplitRecord(fit, [], reported, earlier=earlier).under(folder.root)
    run.write(runs.SPLITS, splits.as_json())
    metrics = write_metrics(run, metrics)
    curves = inline_png(plots.loss_curves(steps)) if steps else None
    report(run, metrics, "qd4v_pretrain", "ensemble", radar=inline_png(radar), curves=curves)
    return metrics


def _collapses(centred: np.ndarray, spec: Spec) -> list[str]:
    """From (members, transforms)."""
    pairs = [(i, j) for j in range(len(centred)) for i in range(j)]
    alike = [(i, j) for i, j in pairs if np.abs(centred[i] - centred[j]).max() < _COLLAPSED]
    if not alike:
        return []
    who = "The members have collapsed into one"
    if len(alike) < len(pairs):
        who = "Members " + ", ".join(f"{i} and {j}" for i, j in alike[:10]) + " hardly differ"
    warning = f"{who}: their centred invariances are within {_COLLAPSED} on every transform. "
    factors = dict(enumerate(spec.dilations))
    if all(factors.get(i, 1) != factors.get(j, 1) for i, j in alike):
        warning += "In a segmenter they still differ, by their dilations. "
    remedy = "more steps, or a higher lr or diversity_weight"
    if spec.recipe.get("diversity") != "targets":
        remedy = f"diversity: targets, or {remedy}"
    return [f"{warning}To part them, pre-train with {remedy}."]


def _targets(ensemble: Ensemble) -> list[dict[str, str | float]] | None:
    recipe = upgraded_recipe(ensemble.spec.recipe)
    if recipe.get("diversity") != "targets":
        return None
    transforms = read_transforms(recipe["transforms"])
    targets = read_targets(recipe["targets"], transforms, recipe["members"], recipe["roles"])
    return targets.describe(transforms)
