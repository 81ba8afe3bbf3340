"""A detector's own part of ``metrics.json`` and ``report.html``."""

from collections.abc import Sequence

from qd4v_core.data.decoding.images import read_image
from qd4v_core.pipeline.task import Report
from qd4v_core.reporting.reports import inline_image, inline_png
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.reporting.verdicts import as_matrix, show_confusion
from qd4v_dense.boxes import drawing
from qd4v_dense.boxes.mistakes import Judged, count_confusion, judge, precision_and_recall
from qd4v_dense.boxes.scores import BoxScores
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.masks.drawing import CONFUSED, FALSE, MISSED, RIGHT, default_palette, legend_of
from qd4v_dense.det.config import bands_of, tiling_of
from qd4v_dense.det.task.costs import count_costs, seconds_alone
from qd4v_dense.det.task.crowding import warn_of_cap
from qd4v_dense.det.task.store import Detector

_WORST = 6


def report_on(
    detector: Detector,
    truths: Sequence[GroundTruth],
    fused: Sequence[Detections],
    scores: BoxScores,
) -> Report:
    model, cfg, fit = detector.model, detector.cfg, detector.record["fit"]
    names, threshold = detector.classes, fit["threshold"]
    warn_of_cap(cfg, truths)
    judged = [judge(*pair, threshold) for pair in zip(fused, truths, strict=True)]
    confusion = count_confusion(judged, fused, truths, len(names))
    metrics = {
        "rule": cfg.QD4V.DATA.RULE,
        "keypoints": list(cfg.QD4V.DATA.KEYPOINTS),
        "keypoint_sigmas": list(cfg.TEST.KEYPOINT_OKS_SIGMAS),
        "tiled": sum(tiling_of(cfg).cuts(truth.size) for truth in truths),
        "detections_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
        "boxes": scores.counts,
        "at_threshold": {"score": threshold, **precision_and_recall(judged)},
        "confusion": as_matrix(confusion, len(names) + 1),
        "costs": count_costs(model, cfg, truths[0].size),
        "backbone": model.backbone.spec.origin,
        "ensemble": model.backbone.spec.label,
        "fit": {**fit, "fine_tuned": not model.backbone.frozen},
    }
    for kind in truths[0].kinds[1:]:
        metrics[f"{kind}_AP"] = scores.by_branch["fused"][f"{kind}_AP"]
        metrics[f"{kind}_weights"] = model.fusion.weights_for(kind).tolist()

    legend = legend_of(names, default_palette(len(names)))
    worst = sorted(zip(truths, fused, judged, strict=True), key=lambda own: -own[2].mistakes)
    examples = []
    for truth, found, verdict in worst[:_WORST]:
        image = read_image(truth.image, bands_of(cfg))
        panels = [
            drawing.draw_truth(image, truth, names),
            drawing.draw_detections(image, found, names, threshold),
            drawing.draw_mistakes(image, truth, found, verdict),
        ]
        drawn = {*truth.classes.tolist(), *found.classes[found.scores >= threshold].tolist()}
        examples.append(
            {
                "name": truth.image.name,
                "panels": [inline_image(panel, 560) for panel in panels],
                "legend": {names[number]: legend[names[number]] for number in sorted(drawn)},
                "mistakes": _mistakes_legend(verdict),
            }
        )
    titles = branch_titles(model.backbone.branch_names, model.backbone.extractor.sources)
    values = {
        "examples": examples,
        "legend": legend,
        "curves": inline_png(drawing.precision_curves(scores.boxes, titles, names, threshold)),
        "confusion": show_confusion(confusion, [*names, "(no box)"]),
        "seconds": seconds_alone(model, cfg, image),
    }
    return Report(metrics, "qd4v_dense", "detection", values)


def _mistakes_legend(judged: Judged) -> dict[str, str]:
    right = int(judged.right.sum())
    return {
        f"{right} right": RIGHT,
        f"{len(judged.missed)} missed": MISSED,
        f"{len(judged.false)} false": FALSE,
        f"{judged.right.size - right} of the wrong class": CONFUSED,
    }
