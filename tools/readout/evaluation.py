"""Scores a readout, and writes ``metrics.json`` and ``report.html``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from qd4v_pretrain import runs
from qd4v_pretrain.devices import choose_device
from qd4v_pretrain.errors import InputError, some
from qd4v_pretrain.progress import log
from qd4v_pretrain.resampling import draws, write_resampled
from qd4v_tools.readout.cache import Extractor, fingerprint
from qd4v_tools.readout.data import Data
from qd4v_tools.readout.report import examples, write_report
from qd4v_tools.readout.scoring import (
    about,
    align,
    among_present,
    headline,
    require_scorable,
    resampled,
    score_all,
)
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.sources import Source
from qd4v_tools.readout.store import Readout, load_readout


def evaluate_readout(
    run: Path, data: str | None, device: str, drawn_on: str | None
) -> dict[str, Any]:
    """Scores on other pictures than the run's own go under ``evaluations/``."""
    chosen_device, readout = choose_device(device), load_readout(run)
    settings, own = readout.settings, Source.parse(readout.settings.named("data"))
    settings.drawn_on = drawn_on or settings.drawn_on
    source = own if data is None else Source.parse(data)
    whole, where = _read_like(source, settings, readout.kind), str(source.path)
    split, wanted = whole.last_split, readout.record["report_fingerprint"]
    report = whole.take(whole.rows(split))
    if split == "train":
        split, rest = "all", whole.rows("train")
        part = whole.take(
            whole.carve(rest, max(1, round(settings.held_out * len(rest))), settings.seed)[1]
        )
        if fingerprint(part.pictures) == wanted:
            split, report = "part of train", part
    digest, report = fingerprint(report.pictures), align(report, readout.kind, readout.names, where)
    require_scorable(report, readout.metric, where)
    shifted = (
        read_shifted(settings, readout.kind, readout.names, readout.metric)
        if digest == wanted
        else {}
    )

    extractor = Extractor(readout.ensemble, readout.view, settings, chosen_device)
    predictions = readout.predict(extractor.of(report, readout.pooling.parts))
    place = (own.name, split, run)
    if digest != wanted:
        predictions = among_present(predictions, report)
        place = (source.name, split, runs.evaluation_folder(run, source.path, digest))
        log.info("These are not the pictures that the run reported on, so its results are kept.")
    return score_and_report(readout, predictions, report, shifted, extractor, *place)


def read_shifted(
    settings: Settings, kind: str, names: Sequence[str], metric: str
) -> dict[str, Data]:
    """Each other data set's test split, else its val split, else all of it."""
    found = {}
    for source in map(Source.parse, settings.shift):
        if source.name in found:
            raise InputError(f"Two data sets in --shift are called {source.name}. Rename one.")
        data = _read_like(source, settings, kind)
        found[source.name] = align(
            data.take(data.rows(data.last_split)), kind, names, str(source.path)
        )
        require_scorable(found[source.name], metric, str(source.path))
    return found


def _read_like(source: Source, settings: Settings, kind: str) -> Data:
    task = "classification" if kind == "classes" else "regression"
    return source.read(settings.targets, task, settings.drawn_on)


def score_and_report(
    readout: Readout,
    predictions: Tensor,
    report: Data,
    shifted: Mapping[str, Data],
    extractor: Extractor,
    name: str,
    split: str,
    folder: Path,
) -> dict[str, Any]:
    scored, metric = score_all(predictions, report), readout.metric
    pairs = zip(readout.names, scored["fused"]["each"], strict=True)
    if absent := [target for target, score in pairs if score is None]:
        cause = "no reported picture shows them" if report.kind == "classes" else "they do not vary"
        log.warning(f"Left out of the means, as {cause}: {some(absent)}.")
    shift = {}
    for other, data in shifted.items():
        found = among_present(readout.predict(extractor.of(data, readout.pooling.parts)), data)
        shift[other] = {**headline(score_all(found, data), metric), "pictures": len(data.pictures)}
        log.info(
            f"{other}: fused {shift[other]['fused']:.1f}, baseline {shift[other]['baseline']:.1f}"
        )
    times = draws(len(report.pictures))
    rows = {"fused": predictions[-1], "baseline": predictions[-2]}
    by_draw = {output: resampled(own, report, metric, times) for output, own in rows.items()}
    metrics = {
        "task": "classification" if readout.kind == "classes" else "regression",
        "split": split,
        "metric": metric,
        **headline(scored, metric),
        "weights": readout.heads.weights.tolist(),
        "classes": readout.names,
        "absent_classes": absent,
        **about(readout.ensemble),
        "data": name,
        "scores": scored,
        "intervals": write_resampled(folder, by_draw),
        "shift": shift,
        "fit": readout.record["fit"],
        "pictures": {**readout.record["pictures"], "report": len(report.pictures)},
    }
    metrics = runs.write_metrics(folder, metrics)
    write_report(folder, metrics, examples(report, predictions[-1]))
    return metrics
