"""Scores a readout, and writes ``metrics.json`` and ``report.html``."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qd4v_core import runs
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.fingerprints import fingerprint, with_settings
from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError, some
from qd4v_core.progress import log
from qd4v_core.reporting.reports import headline, write_metrics
from qd4v_core.reporting.resampling import Resampler
from qd4v_core.reporting.verdicts import as_matrix, folds_behind, show_confusion
from qd4v_core.settings import both_spellings
from qd4v_tools.readout.cache import FeatureCache, fingerprint_images
from qd4v_tools.readout.data.dataset import Data
from qd4v_tools.readout.data.sources import Source
from qd4v_tools.readout.features import seconds_alone
from qd4v_tools.readout.intervals import groups_in, intervals_of
from qd4v_tools.readout.report import worst_images, write_report
from qd4v_tools.readout.scoring import (
    about,
    align,
    among_present,
    require_scorable,
    score_all,
    widened,
)
from qd4v_tools.readout.settings import Settings
from qd4v_tools.readout.store import Readout, load_readout, warn_about_crops

DATA_DIGEST = "the digest of the pictures and labels"


def evaluate_readout(
    run: Path,
    data: str | None,
    device: str,
    drawn_on: str | None,
    bands: list[int] | None = None,
    shift: bool = False,
    images: str | None = None,
) -> dict[str, Any]:
    """Scores on other images, labels or settings than the run's own go under ``evaluations/``.

    Every image counts and every class may be predicted, unless `data` is named as a `shift`.
    """
    chosen_device, readout = choose_device(device), load_readout(run)
    settings, own = readout.settings, Source.parse(readout.settings.named("data"))
    asked: dict[str, object] = {"drawn_on": drawn_on, "bands": bands, "images": images}
    changed = {key: x for key, x in asked.items() if x not in (None, getattr(settings, key))}
    vars(settings).update(changed)
    source = own if data is None else Source.parse(data)
    whole = read_like(source, settings, readout.kind, readout.crops, images)
    where = str(source.path)

    def identify(rows: Sequence[int]) -> str:
        return fingerprint_images([whole.images[row] for row in rows])

    splitter = whole.splitter(source.path, settings)
    chosen = splitter.to_score(whole.by_split(), identify, readout.record, run)
    report = align(whole.take(chosen.items), readout.kind, readout.names, where, shift)
    require_scorable(report, readout.metric, where)
    targets = (readout.kind, readout.names, readout.metric)
    shifted = read_shifted(settings, *targets, readout.crops) if chosen.own and not shift else {}

    cache = FeatureCache(readout.ensemble, readout.view, settings, chosen_device)
    predictions = readout.predict(cache.of(report, readout.pooling.parts))
    labels = labels_digest(report, shifted)
    predictions = among_present(predictions, report) if shift else widened(predictions, report)
    again = chosen.own and not (changed or shift) and _has_own_labels(readout, labels, whole)
    digest = with_settings(chosen.fingerprint, {"labels": labels, **changed})
    variant = "-shift" if shift else ""
    with runs.evaluation(run, source.path, digest, chosen.split, again, variant) as folder:
        place = ((own if again else source).name, chosen.split, folder)
        groups = groups_in(report, source.path, settings)
        return score_and_report(readout, predictions, report, groups, shifted, cache, *place)


def data_digest(data: Data, prints: Mapping[str, str]) -> int:
    """Of every label, and each split's fingerprint."""
    return zlib.crc32(data.targets.tobytes() + str(sorted(prints.items())).encode())


def labels_digest(report: Data, shifted: Mapping[str, Data]) -> str:
    """Of all that the scores depend on, besides the model and the reported images."""
    values = (x for data in (report, *shifted.values()) for x in (data.targets, data.units))
    images = (fingerprint_images(data.images) for data in shifted.values())
    return fingerprint([*(np.asarray(x, float) for x in values if x is not None), *images])


def _has_own_labels(readout: Readout, labels: str, whole: Data) -> bool:
    if "report_labels" in readout.record:
        return labels == readout.record["report_labels"]
    # The first release kept only a digest of the whole data set, so all of it has to be read.
    splits = (split for split in SPLITS if split in whole.splits)
    prints = {split: fingerprint_images(whole.take(whole.rows(split)).images) for split in splits}
    stored = readout.record["identity"][DATA_DIGEST]
    return whole.names == readout.names and data_digest(whole, prints) == stored


def read_shifted(
    settings: Settings, kind: str, names: Sequence[str], metric: str, crops: bool | None
) -> dict[str, Data]:
    """Each other data set's test split, else its val split, else all of it."""
    found = {}
    for source in map(Source.parse, settings.shift):
        if source.name in found:
            raise InputError(f"Two data sets in --shift are called {source.name}. Rename one.")
        data = read_like(source, settings, kind, crops)
        scored = data.take(data.rows(data.last_split))
        found[source.name] = align(scored, kind, names, str(source.path), shift=True)
        require_scorable(found[source.name], metric, str(source.path))
    return found


def read_like(
    source: Source, settings: Settings, kind: str, crops: bool | None, images: str | None = None
) -> Data:
    """Other data may be laid out another way, so the run's pattern holds only where it fits."""
    patterns = Patterns(images or (None if source.known_as else settings.images))
    if images is None:
        patterns = patterns.if_found(folder_of(source.path))
    task = "classification" if kind == "classes" else "regression"
    return source.read(
        settings.targets,
        task,
        settings.drawn_on,
        settings.bands_in_range,
        crops=crops,
        patterns=patterns,
    )


def score_and_report(
    readout: Readout,
    predictions: Tensor,
    report: Data,
    groups: Sequence[str],
    shifted: Mapping[str, Data],
    cache: FeatureCache,
    name: str,
    split: str,
    folder: Path,
) -> dict[str, Any]:
    scored, metric = score_all(predictions, report), readout.metric
    warn_about_crops(readout)
    pairs = zip(report.names, scored["fused"]["each"], strict=True)
    if absent := [target for target, score in pairs if score is None]:
        cause = "no reported image shows them" if report.kind == "classes" else "they do not vary"
        log.warning(f"Left out of the means, as {cause}: {some(absent)}.")
    shift = {}
    for other, data in shifted.items():
        found = among_present(readout.predict(cache.of(data, readout.pooling.parts)), data)
        scores = headline(score_all(found, data), metric)
        shift[other] = both_spellings({**scores, "pictures": len(data.images)})
        log.info(f"On {other}, the model scores {shift[other]['fused']:.1f}.")
    resampler = Resampler(groups, folds_behind(readout.record, split))
    confusion = Counter[tuple[int, int]]()
    if report.kind == "classes":
        guesses = predictions[-1].argmax(dim=1).tolist()
        confusion.update(zip(report.targets.tolist(), guesses, strict=True))
    metrics = {
        "task": "classification" if readout.kind == "classes" else "regression",
        "split": split,
        "metric": metric,
        **headline(scored, metric),
        "weights": readout.heads.weights.tolist(),
        "classes": report.names,
        "absent_classes": absent,
        **about(readout.ensemble),
        "data": name,
        "scores": scored,
        "intervals": intervals_of(predictions, report, metric, resampler, folder),
        "shift": shift,
        "confusion": as_matrix(confusion, len(report.names)) if confusion else None,
        **{key: readout.record.get(key) for key in ("cross_validation", "learning_curve")},
        "twins_left_out": readout.record.get("twins_left_out", 0),
        "fit": readout.record["fit"],
        "pictures": {**readout.record["pictures"], "report": len(report.images)},
    }
    metrics = write_metrics(folder, metrics)
    seconds = seconds_alone(readout.ensemble.to(cache.device), readout.view, cache.dtype)
    matrix = show_confusion(confusion, report.names) if confusion else None
    write_report(folder, metrics, worst_images(report, predictions[-1]), matrix, seconds)
    return metrics
