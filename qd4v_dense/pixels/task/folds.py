"""Fits a segmenter fold by fold, on features that the cache keeps between them."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from qd4v_core.data.roles import Parts, Splitter
from qd4v_core.progress import log, progress, quietly
from qd4v_core.reporting.reports import headline
from qd4v_core.reporting.verdicts import describe_out_of_fold
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.scores import summarise
from qd4v_dense.pixels.task.intervals import intervals_of, resampler_of
from qd4v_dense.seg.fitting import solve_heads
from qd4v_dense.seg.metric import QDMetric
from qd4v_dense.seg.running.runner import loader_of

_FEWEST_LOCATIONS = 50_000


def with_labels_held_out(
    folds: Sequence[Parts[Pair]], blank: Container[Path], splitter: Splitter[Pair]
) -> list[Parts[Pair]]:
    """A fold that holds out only `blank` images, which have no labelled pixel, chooses others."""
    mended = []
    for fold in folds:
        labelled = [pair for pair in fold.fit if pair.image not in blank]
        if labelled and all(pair.image in blank for pair in fold.held_out):
            with quietly():
                fit, held_out = splitter.hold_out(labelled)
            mended.append(replace(fold, fit=fit, held_out=held_out))
        else:
            mended.append(fold)
    return mended


def fit_each_fold(cfg: Config, model: Any, folds: Sequence[Parts[Pair]]) -> Iterator[Parts[Pair]]:
    """Yields each fold while `model` has the heads and the fusion that were fitted without it."""
    settings = SolverSettings.of(cfg.train_cfg)
    fewer = max(min(settings.max_locations, _FEWEST_LOCATIONS), settings.max_locations // 2)
    settings = replace(settings, max_locations=fewer, learning_curve=False)
    for number, fold in enumerate(folds, 1):
        log.info(
            f"Fold {number} of {len(folds)}: {len(fold.fit)} images to fit, {len(fold.held_out)} "
            f"held out, {len(fold.report)} to score."
        )
        sides = (("train_dataloader", fold.fit), ("val_dataloader", fold.held_out))
        training, held_out = (loader_of(cfg, *side) for side in sides)
        with quietly():
            solve_heads(model, training, held_out, settings, cfg.randomness.seed, brief=True)
        yield fold


@torch.no_grad()
def cross_validate(cfg: Config, model: Any, folds: Sequence[Parts[Pair]]) -> QDMetric:
    """In the first process, it has the scores of all the folds' images, in their order."""
    metric, results = QDMetric(), []
    metric.dataset_meta, metric.for_report = {"classes": cfg.dataset.classes}, True
    for fold in fit_each_fold(cfg, model, folds):
        for batch in progress(loader_of(cfg, "test_dataloader", fold.report), "Scoring the fold"):
            metric.process(batch, [sample.to_dict() for sample in model.test_step(batch)])
        metric.evaluate(len(fold.report))
        results += metric.each
    if results:
        metric.compute_metrics(results)
    return metric


def describe_folds(
    scored: QDMetric, names: Sequence[str], folds: Sequence[Parts[Pair]], splitter: Splitter[Pair]
) -> dict[str, Any]:
    fused = scored.tallies[:, -1]
    each = [summarise(x.sum(dim=0))["mIoU"] for x in fused.split([len(x.report) for x in folds])]
    scores = headline(dict(zip([*names, "fused"], scored.summaries, strict=True)), "mIoU")
    pairs = [pair for fold in folds for pair in fold.report]
    resampler = resampler_of(scored, pairs, splitter, len(folds))
    interval = intervals_of(scored, names, resampler)["fused"]
    return describe_out_of_fold(scores, scored.name, each, interval, resampler)
