"""Scores a detector, and writes ``metrics.json`` and ``report.html``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.data.finding.patterns import Patterns
from qd4v_core.data.finding.tree import folder_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.fingerprints import with_settings
from qd4v_core.data.roles import Scored
from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError, all_at_once, some
from qd4v_core.progress import log
from qd4v_core.reporting.reports import headline, write_metrics
from qd4v_core.reporting.resampling import Resampler
from qd4v_core.reporting.verdicts import as_matrix, folds_behind
from qd4v_dense.boxes.intervals import intervals_of
from qd4v_dense.boxes.mistakes import count_confusion, judge, precision_and_recall
from qd4v_dense.boxes.precision import SCORES, Ranking
from qd4v_dense.data.boxes.data import fingerprint_boxes, require_boxes
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.det.config import tiling_of
from qd4v_dense.det.task.costs import count_costs
from qd4v_dense.det.task.crowding import warn_of_cap
from qd4v_dense.det.task.folds import groups_of
from qd4v_dense.det.task.inference import Detected, detect_all
from qd4v_dense.det.task.reading import check_labels, data_name, open_data, splitter_of
from qd4v_dense.det.task.report import write_report
from qd4v_dense.det.task.store import Detector, load_detector


def evaluate_detector(
    run: Path,
    data: Path | None,
    device: str,
    drawn_on: str | None,
    bands: Sequence[int] | None = None,
    images: str | None = None,
) -> dict[str, Any]:
    """Scores on other data or settings than the run's own go under ``evaluations/``."""
    chosen_device = choose_device(device)
    detector = load_detector(run)
    settings = detector.cfg.QD4V.DATA
    own_root, name, changed = (
        settings.ROOT,
        Path(data or data_name(detector.cfg)),
        dict[str, object](),
    )
    if drawn_on not in (None, settings.DRAWN_ON):
        changed["drawn_on"] = settings.DRAWN_ON = drawn_on
    if bands is not None and tuple(bands) != tuple(settings.BANDS):
        changed["bands"] = settings.BANDS = tuple(bands)
    if images not in (None, settings.IMAGES):
        changed["images"] = images
    chosen, rule = choose_reported(detector, run, data, images)
    groups = groups_of(detector.cfg, chosen.items)  # while the root is where they lie
    if chosen.own and data is not None:
        settings.ROOT = own_root
    scored = (name, with_settings(chosen.fingerprint, changed), chosen.split)
    detector.model.to(chosen_device)
    with runs.evaluation(run, *scored, own=chosen.own and not changed) as folder:
        return score_and_report(detector, chosen.items, chosen.split, rule, folder, groups=groups)


def choose_reported(
    detector: Detector, run: Path, data: Path | None, images: str | None = None
) -> tuple[Scored[GroundTruth], str]:
    """Checks them too, and gives the rule to score them by. `data` becomes the detector's own."""
    cfg, settings = detector.cfg, detector.cfg.QD4V.DATA
    if data is not None:
        settings.ROOT, settings.SPLITS, settings.LAYOUT = str(data.resolve()), SPLITS, "auto"
        # Other data may be laid out another way.
        settings.IMAGES = Patterns(settings.IMAGES).if_found(folder_of(data)).images or ""
    settings.IMAGES = images or settings.IMAGES
    with all_at_once():
        found = open_data(cfg)
        if not found.splits:
            raise InputError(f"{data_name(cfg)} has no labelled images. Pass another --data.")
        splitter = splitter_of(cfg, found.splits)
        checked = check_labels(cfg, splitter.candidates(found.splits, run))
    chosen = splitter.to_score(checked.truths, fingerprint_boxes, detector.record, run)
    require_boxes(chosen.items, f"The reported images of {data_name(cfg)}")
    return chosen, settings.RULE if chosen.own else found.rule


def score_and_report(
    detector: Detector,
    truths: Sequence[GroundTruth],
    split: str,
    rule: str,
    folder: Path,
    detected: Detected | None = None,
    groups: Sequence[str] = (),
) -> dict[str, Any]:
    """`detected` is what has been found in them already, as it has out of fold."""
    model, classes = detector.model, detector.classes
    warn_of_cap(detector.cfg, truths)
    detected = detected or detect_all(model, detector.cfg, [truth.image for truth in truths])
    names = model.backbone.branch_names
    found, threshold = detected.by_name(names), detector.record["fit"]["threshold"]
    judged = [judge(*pair, threshold) for pair in zip(detected.fused, truths, strict=True)]
    confusion = count_confusion(judged, detected.fused, truths, len(classes))
    rankings = {name: Ranking(each, truths, len(classes), rule) for name, each in found.items()}
    scores = {name: ranking.summary() for name, ranking in rankings.items()}
    counts = rankings["fused"].wanted.sum(axis=0).tolist()
    absent = [name for name, count in zip(classes, counts, strict=True) if not count]
    if absent:
        log.warning(f"Left out of the means, as no reported image shows them: {some(absent)}.")
    groups = groups or groups_of(detector.cfg, truths)
    resampler = Resampler(groups, folds_behind(detector.record, split))
    spread = intervals_of(rankings, resampler, folder)
    for kind in truths[0].kinds[1:]:
        _score_shapes(kind, found, truths, detector, scores, spread, resampler)
    shapes = {f"{kind}_AP": scores["fused"][f"{kind}_AP"] for kind in truths[0].kinds[1:]}
    metrics = {
        "task": "detection",
        "split": split,
        "metric": "AP",
        **headline(scores, "AP"),
        **shapes,
        "weights": model.fusion.weights.tolist(),
        **{f"{x}_weights": model.fusion.weights_for(x).tolist() for x in truths[0].kinds[1:]},
        "classes": classes,
        "absent_classes": absent,
        "outputs": names,
        "sources": model.backbone.extractor.sources,
        "rule": rule,
        "keypoints": list(detector.cfg.QD4V.DATA.KEYPOINTS),
        "keypoint_sigmas": list(detector.cfg.TEST.KEYPOINT_OKS_SIGMAS),
        "tiled": sum(tiling_of(detector.cfg).cuts(truth.size) for truth in truths),
        "detections_per_image": detector.cfg.TEST.DETECTIONS_PER_IMAGE,
        "scores": scores,
        "intervals": spread,
        "boxes": counts,
        "at_threshold": {"score": threshold, **precision_and_recall(judged)},
        "confusion": as_matrix(confusion, len(classes) + 1),
        **{key: detector.record.get(key) for key in ("cross_validation", "learning_curve")},
        "twins_left_out": detector.record.get("twins_left_out", 0),
        "costs": count_costs(model, detector.cfg, truths[0].size),
        "backbone": model.backbone.spec.origin,
        "ensemble": model.backbone.spec.label,
        "data": Path(data_name(detector.cfg)).name,
        "fit": {**detector.record["fit"], "fine_tuned": detector.cfg.MODEL.BACKBONE.FREEZE_AT < 5},
        "pictures": {**detector.record["pictures"], "report": len(truths)},
    }
    metrics = write_metrics(folder, metrics)
    images = list(zip(truths, detected.fused, judged, strict=True))
    write_report(folder, detector, metrics, rankings, images, confusion)
    return metrics


def _score_shapes(
    kind: str,
    found: Mapping[str, Sequence[Detections]],
    truths: Sequence[GroundTruth],
    detector: Detector,
    scores: dict[str, Any],
    spread: dict[str, Any],
    resampler: Resampler,
) -> None:
    """Adds ``mask_AP`` or ``keypoint_AP`` and its like to `scores`, and intervals to `spread`."""
    judging = (len(detector.classes), "coco", kind, detector.cfg.TEST.KEYPOINT_OKS_SIGMAS)
    rankings = {name: Ranking(each, truths, *judging) for name, each in found.items()}

    def named(values: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{kind}_{key}": values[key] for key in SCORES}

    for name, ranking in rankings.items():
        summary = ranking.summary()
        scores[name].update(named(summary))
        scores[name]["by_class"].update(named(summary["by_class"]))
    spread["fused"].update(named(intervals_of({"fused": rankings["fused"]}, resampler)["fused"]))
