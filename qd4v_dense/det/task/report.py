"""A detection run's ``report.html``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.data.decoding.images import read_image
from qd4v_core.reporting.reports import inline_image, inline_png, report
from qd4v_core.reporting.score_tables import titles_in
from qd4v_core.reporting.verdicts import Confusion, show_confusion
from qd4v_dense.boxes import drawing
from qd4v_dense.boxes.mistakes import Judged
from qd4v_dense.boxes.precision import Ranking
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_dense.data.masks.drawing import CONFUSED, FALSE, MISSED, RIGHT, default_palette, legend_of
from qd4v_dense.det.config import bands_of
from qd4v_dense.det.task.costs import seconds_alone
from qd4v_dense.det.task.store import Detector

_WORST = 6


def write_report(
    folder: Path,
    detector: Detector,
    metrics: Mapping[str, Any],
    rankings: Mapping[str, Ranking],
    images: Sequence[tuple[GroundTruth, Detections, Judged]],
    confusion: Confusion,
) -> None:
    names, threshold = metrics["classes"], metrics["fit"]["threshold"]
    bands, examples = bands_of(detector.cfg), []
    legend = legend_of(names, default_palette(len(names)))
    for truth, fused, judged in sorted(images, key=lambda own: -own[2].mistakes)[:_WORST]:
        image = read_image(truth.image, bands)
        panels = [
            drawing.draw_truth(image, truth, names),
            drawing.draw_detections(image, fused, names, threshold),
            drawing.draw_mistakes(image, truth, fused, judged),
        ]
        drawn = {*truth.classes.tolist(), *fused.classes[fused.scores >= threshold].tolist()}
        examples.append(
            {
                "name": truth.image.name,
                "panels": [inline_image(panel, 560) for panel in panels],
                "legend": {names[number]: legend[names[number]] for number in sorted(drawn)},
                "mistakes": _mistakes_legend(judged),
            }
        )
    titles = titles_in(metrics)
    values = {
        "legend": legend,
        "curves": inline_png(drawing.precision_curves(rankings, titles, names, threshold)),
        "confusion": show_confusion(confusion, [*names, "(no box)"]),
        "seconds": seconds_alone(detector.model, detector.cfg, image),
    }
    report(folder, metrics, "qd4v_dense", "detection", examples=examples, **values)


def _mistakes_legend(judged: Judged) -> dict[str, str]:
    right = int(judged.right.sum())
    return {
        f"{right} right": RIGHT,
        f"{len(judged.missed)} missed": MISSED,
        f"{len(judged.false)} false": FALSE,
        f"{judged.right.size - right} of the wrong class": CONFUSED,
    }
