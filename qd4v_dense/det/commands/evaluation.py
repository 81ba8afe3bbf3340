"""Scores a detector, and writes ``metrics.json`` and ``report.html``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_dense.boxes import drawing
from qd4v_dense.boxes.precision import Ranking, intervals, resample
from qd4v_dense.data.boxes.data import check_boxes, fingerprint_boxes, read_boxes, require_boxes
from qd4v_dense.data.boxes.records import Detections, GroundTruth
from qd4v_dense.det.commands.costs import count_costs
from qd4v_dense.det.commands.crowding import warn_of_cap
from qd4v_dense.det.commands.inference import detect_all
from qd4v_dense.det.commands.store import Detector, load_detector
from qd4v_dense.det.config import bands_of
from qd4v_pretrain.augment.views import evenly_spaced
from qd4v_pretrain.core import runs
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.errors import InputError, all_at_once, some
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.core.reports import headline, inline_image, inline_png, report, write_metrics
from qd4v_pretrain.core.resampling import write_resampled
from qd4v_pretrain.data.decoding.bands import Bands
from qd4v_pretrain.data.decoding.images import read_image
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.fingerprints import with_settings
from qd4v_pretrain.data.roles import at_random, last_split, split_to_score

_EXAMPLES = 6


def evaluate_detector(
    run: Path, data: Path | None, device: str, drawn_on: str | None, bands: Bands | None = None
) -> dict[str, Any]:
    """Scores on other data or settings than the run's own go under ``evaluations/``."""
    chosen_device = choose_device(device)
    detector = load_detector(run)
    settings = detector.cfg.QD4V.DATA
    root, changed = data or Path(settings.ROOT), dict[str, object]()
    if drawn_on not in (None, settings.DRAWN_ON):
        changed["drawn_on"] = settings.DRAWN_ON = drawn_on
    if bands is not None and tuple(bands) != tuple(settings.BANDS):
        changed["bands"] = settings.BANDS = tuple(bands)
    with all_at_once():
        own_data = (settings.SPLITS, settings.LAYOUT) if data is None else (SPLITS, "auto")
        found = read_boxes(root, *own_data)
        if not found.splits:
            raise InputError(f"{root} has no labelled images. Pass another --data.")
        split = last_split(found.splits)
        labelled = {split: found.splits[split]}
        checked = check_boxes(labelled, detector.classes, settings.DRAWN_ON, bands_of(detector.cfg))
    carve = at_random(settings.HELD_OUT, detector.cfg.SEED)
    chosen = split_to_score(checked.truths, carve, fingerprint_boxes, detector.record)
    require_boxes(chosen.items, f"The reported images of {root}")
    rule, other = (settings.RULE, None) if chosen.own else (found.rule, root)
    scored = (root, with_settings(chosen.fingerprint, changed), chosen.split)
    detector.model.to(chosen_device)
    with runs.evaluation(run, *scored, own=chosen.own and not changed) as folder:
        return score_and_report(detector, chosen.items, chosen.split, rule, folder, other)


def score_and_report(
    detector: Detector,
    truths: Sequence[GroundTruth],
    split: str,
    rule: str,
    folder: Path,
    data: Path | None = None,
) -> dict[str, Any]:
    """`data` is the folder of the images, if they are not the run's own."""
    model, classes = detector.model, detector.classes
    warn_of_cap(detector.cfg, truths)
    fused, outputs = detect_all(model, detector.cfg, [truth.image for truth in truths])
    names = model.backbone.branch_names
    found = {**dict(zip(names, zip(*outputs, strict=True), strict=True)), "fused": fused}
    rankings = {name: Ranking(each, truths, len(classes), rule) for name, each in found.items()}
    scores = {name: ranking.summary() for name, ranking in rankings.items()}
    counts = rankings["fused"].wanted.sum(axis=0).tolist()
    absent = [name for name, count in zip(classes, counts, strict=True) if not count]
    if absent:
        log.warning(f"Left out of the means, as no reported image shows them: {some(absent)}.")
    resampled = resample(rankings["fused"], rankings.get("baseline"))
    write_resampled(folder, {name: own[:, 0] for name, own in resampled.items()})
    metrics = {
        "task": "detection",
        "split": split,
        "metric": "AP",
        **headline(scores, "AP"),
        "weights": model.fusion.weights.tolist(),
        "classes": classes,
        "absent_classes": absent,
        "outputs": names,
        "rule": rule,
        "detections_per_image": detector.cfg.TEST.DETECTIONS_PER_IMAGE,
        "scores": scores,
        "intervals": intervals(resampled),
        "boxes": counts,
        "costs": count_costs(model, detector.cfg, truths[0].size),
        "backbone": model.backbone.spec.origin,
        "ensemble": model.backbone.spec.label,
        "data": Path(data or detector.cfg.QD4V.DATA.ROOT).resolve().name,
        "fit": {**detector.record["fit"], "fine_tuned": detector.cfg.MODEL.BACKBONE.FREEZE_AT < 5},
        "pictures": {**detector.record["pictures"], "report": len(truths)},
    }
    metrics = write_metrics(folder, metrics)
    curves = inline_png(drawing.precision_curves(rankings, classes))
    examples = [
        _example(truths[index], fused[index], metrics, bands_of(detector.cfg))
        for index in evenly_spaced(len(truths), _EXAMPLES)
    ]
    report(folder, metrics, "qd4v_dense", "detection", curves=curves, examples=examples)
    return metrics


def _example(
    truth: GroundTruth, fused: Detections, metrics: Mapping[str, Any], bands: Bands | None
) -> dict[str, Any]:
    image, names = read_image(truth.image, bands), metrics["classes"]
    panels = [
        drawing.draw_truth(image, truth, names),
        drawing.draw_detections(image, fused, names, metrics["fit"]["threshold"]),
    ]
    return {"name": truth.image.name, "panels": [inline_image(x, 640) for x in panels]}
