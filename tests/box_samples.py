"""Random boxes, and other people's scores for them, which the detection tests share."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from qd4v_core import runs
from qd4v_core.pipeline.storing import load_model, save_model
from qd4v_core.storage.ownership import Folder
from qd4v_dense.data.boxes.detections import Detections
from qd4v_dense.data.boxes.records import GroundTruth
from qd4v_tools.tasks import task_named


def load_detector(run):
    return load_model(task_named("detector"), run)


def save_changed(detector, values, folder):
    """As a run in `folder`, with these `values` in its config."""
    from qd4v_dense.det.task.settings import variant

    changed = replace(detector, cfg=variant(detector.cfg, values))
    folder.mkdir(exist_ok=True)
    save_model(task_named("detector"), changed, Folder(runs.record_of(folder)))
    return folder


def random_truth(generator, count=6, classes=3, difficult=0.0, crowd=0.0):
    starts = generator.integers(0, 60, (count, 2))
    corners = np.hstack([starts, starts + generator.integers(8, 40, (count, 2))]).astype(float)
    flags = (generator.random(count) < share for share in (difficult, crowd))
    return GroundTruth(
        Path("-"), (100, 100), corners, generator.integers(classes, size=count), *flags
    )


def noisy_detections(generator, truth, noise=2.0, copies=2):
    """Near the labelled boxes, some twice and some of another class. Corners are whole halves."""
    rows = generator.integers(len(truth.classes) or 1, size=copies * len(truth.classes))
    moved = truth.boxes[rows] + generator.normal(0, noise, (len(rows), 4))
    corners = (2 * moved).round().clip(0, 198) / 2
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2] + 1)
    classes = np.where(generator.random(len(rows)) < 0.15, 0, truth.classes[rows])
    scores = torch.from_numpy(generator.random(len(rows))).float()
    return Detections(torch.from_numpy(corners).float(), scores, torch.from_numpy(classes))


def as_coco(truths, names, first_id=1, gap=1):
    categories = [{"id": first_id + gap * i, "name": name} for i, name in enumerate(names)]
    images, annotations = [], []
    for index, truth in enumerate(truths):
        width, height = truth.size
        images.append(
            {"id": index, "file_name": truth.image.name, "width": width, "height": height}
        )
        for (x0, y0, x1, y1), number, crowd in zip(
            truth.boxes.tolist(), truth.classes, truth.crowd, strict=True
        ):
            entry = {"id": len(annotations) + 1, "image_id": index, "iscrowd": int(crowd)}
            entry.update(bbox=[x0, y0, x1 - x0, y1 - y0], area=(x1 - x0) * (y1 - y0))
            annotations.append({**entry, "category_id": categories[number]["id"]})
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def pycocotools_scores(dataset, results):
    """AP, AP50 and AP75."""
    labelled = COCO()
    labelled.dataset = dataset
    labelled.createIndex()
    evaluation = COCOeval(labelled, labelled.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return (100 * evaluation.stats[:3]).tolist()


def score_predictions(path, truths, names):
    """pycocotools on a ``detections.json``."""
    ids = {truth.image.name: index for index, truth in enumerate(truths)}
    results = [
        {**x, "image_id": ids[x["file_name"]], "category_id": names.index(x["category"]) + 1}
        for x in json.loads(path.read_text())
        if x["file_name"] in ids
    ]
    return pycocotools_scores(as_coco(truths, names), results)
