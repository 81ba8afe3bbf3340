"""Scores a segmenter, and writes ``metrics.json`` and ``report.html``."""

from __future__ import annotations

import copy
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import Runner

from qd4v_dense.data.boxes.records import Box, Labelled
from qd4v_dense.data.masks.data import examine, layout_of, require_labelled
from qd4v_dense.data.masks.layouts import Found, Pair
from qd4v_dense.probe.scores import resampled_miou
from qd4v_dense.seg.commands.config import use_bands
from qd4v_dense.seg.commands.report import write_report
from qd4v_dense.seg.commands.runner import open_runner
from qd4v_dense.seg.dataset import open_data
from qd4v_dense.seg.metric import QDMetric
from qd4v_dense.seg.store import Segmenter, load_segmenter
from qd4v_dense.seg.tta import QDTTAModel
from qd4v_pretrain.core import runs
from qd4v_pretrain.core.devices import choose_device
from qd4v_pretrain.core.errors import InputError, all_at_once, some
from qd4v_pretrain.core.processes import Processes
from qd4v_pretrain.core.progress import log
from qd4v_pretrain.core.resampling import draws, write_resampled
from qd4v_pretrain.data.finding.files import read_bytes
from qd4v_pretrain.data.finding.words import SPLITS
from qd4v_pretrain.data.limits import DATA_SET_MB

_ANY_LAYOUT: dict[str, Any] = {
    **dict.fromkeys(("images", "masks")),
    **dict.fromkeys(("picture_suffix", "mask_suffix"), ""),
    "split_names": {},
}


@dataclass(frozen=True)
class Pictures:
    """Those to score: a `part` of the `dataset`, which the report calls `split`."""

    dataset: Any
    part: str
    split: str
    pairs: list[Pair]
    fingerprint: str
    found: Found


def evaluate_segmenter(
    run: Path, data: Path | None, device: str, tta: bool, reading: Mapping[str, Any]
) -> dict[str, Any]:
    """Scores with `tta`, or on other data or settings than the run's, go under ``evaluations/``."""
    chosen_device = choose_device(device)
    segmenter = load_segmenter(run)
    if tta and not segmenter.cfg.tta_pipeline:
        raise InputError(f"{run} was trained with no tta_pipeline in its config. Leave out --tta.")
    pictures, stored = choose_pictures(segmenter, data, reading), segmenter.cfg.dataset
    changed = {key: value for key, value in reading.items() if value != stored.get(key)}
    use_bands(segmenter.cfg, reading.get("bands"))
    own = pictures.fingerprint == segmenter.record["report_fingerprint"] and not (tta or changed)
    scored = (Path(pictures.dataset.root), runs.with_settings(pictures.fingerprint, changed))
    with runs.evaluation(run, *scored, pictures.split, own, "-tta" * tta) as folder:
        return score_stored(segmenter, pictures, folder, chosen_device, tta)


def choose_pictures(
    segmenter: Segmenter, data: Path | None, reading: Mapping[str, Any]
) -> Pictures:
    """The test split, else val, else the run's own part of train, else all. They are checked.

    `reading` has keys of the ``dataset`` section that override the run's.
    """
    dataset = copy.deepcopy(segmenter.cfg.dataset)
    dataset.update(reading)
    if data is not None:  # other data may be laid out another way
        dataset.update(root=str(data.resolve()), layout="auto")
        if dataset.images is not None and not layout_of(dataset).folders():
            for key, value in _ANY_LAYOUT.items():
                dataset[key] = value
    with all_at_once():
        found = open_data(dataset)
        if not found.splits:
            raise InputError(f"{dataset.root} has no {' or '.join(dataset.splits)} split. Add one.")
        part = next(name for name in SPLITS[::-1] if name in found.splits)
        pairs, split = found.splits[part], "all" if part == "train" else part
        own = segmenter.record["report_fingerprint"]
        if part == "train" and len(pairs) > 2 and fingerprint(found.parts().report) == own:
            part, pairs, split = "report", found.parts().report, found.parts().report_split
        require_labelled(*examine(found, {"reported": pairs}, dataset, pictures=True))
    return Pictures(dataset, part, split, pairs, fingerprint(pairs), found)


def score_stored(
    segmenter: Segmenter, pictures: Pictures, folder: Path, device: torch.device, tta: bool = False
) -> dict[str, Any]:
    cfg, model = copy.deepcopy(segmenter.cfg), segmenter.model
    for key in ("ignore_index", "drawn_on"):  # the report draws the labels as they were scored
        segmenter.cfg.dataset[key] = pictures.dataset[key]
    model.tile, loaded = "auto", cfg.test_dataloader.dataset
    for key, value in {**pictures.dataset, "part": pictures.part}.items():
        loaded[key] = value
    if tta:
        model, loaded.pipeline = QDTTAModel(model), cfg.tta_pipeline
    with tempfile.TemporaryDirectory() as scratch:
        cfg.update(work_dir=scratch, default_scope="mmseg", test_cfg={"type": "TestLoop"})
        with open_runner(cfg, model, Processes(device), Path(scratch, runs.LOG)) as runner:
            scored = score(runner)
    own = pictures.fingerprint == segmenter.record["report_fingerprint"]
    data = None if own else pictures.dataset.root
    return write_results(segmenter, scored, pictures.pairs, pictures.split, folder, tta, data)


def score(runner: Runner) -> QDMetric:
    """Which holds the scores in the first process."""
    runner.test()
    return runner.test_evaluator.metrics[0]


def write_results(
    segmenter: Segmenter,
    scored: QDMetric,
    pairs: Sequence[Pair],
    split: str,
    folder: Path,
    tta: bool = False,
    data: str | None = None,
) -> dict[str, Any]:
    """`data` is the folder of the pictures, if they are not the run's own."""
    model, classes = segmenter.model, list(segmenter.cfg.dataset.classes)
    *each, fused = scored.summaries
    outputs, times = dict(zip(model.fuser.names, each, strict=True)), draws(len(scored.tallies))
    resampled = {
        name: resampled_miou(scored.tallies[:, row].numpy(), times)
        for name, row in (("fused", -1), ("baseline", -2))[: 1 + ("baseline" in outputs)]
    }
    absent = [name for name, iou in zip(classes, fused["IoU"], strict=True) if iou is None]
    if absent:
        log.warning(f"Left out of the means, as no reported picture shows them: {some(absent)}.")
    if model.backbone.fine_tuned and "baseline" in outputs and len(outputs) > 1:
        log.info("This baseline was fine-tuned with the members. One backbone is a run of its own.")
    fit = {key: value for key, value in segmenter.record["fit"].items() if key != "subsets"}
    metrics = {
        "task": "segmentation",
        "split": split,
        "metric": "mIoU",
        "fused": fused["mIoU"],
        "baseline": outputs["baseline"]["mIoU"] if "baseline" in outputs else None,
        "members": [scores["mIoU"] for name, scores in outputs.items() if name != "baseline"],
        "weights": model.fuser.output_weights(),
        "class_weights": {
            classes[label]: model.fuser.weights[:, label].tolist()
            for label in fit.pop("own_weights")
        },
        "classes": classes,
        "mask_values": list(segmenter.cfg.dataset.mask_values),
        "absent_classes": absent,
        "outputs": list(outputs),
        "scores": {**outputs, "fused": fused},
        "intervals": write_resampled(folder, resampled),
        "backbone": model.backbone.spec.origin,
        "ensemble": model.backbone.spec.label,
        "data": Path(data or segmenter.cfg.dataset.root).name,
        "fit": {**fit, "fusion": model.fuser.settings.method},
        "tta": tta,
        "pictures": {**segmenter.record["pictures"], "report": len(pairs)},
    }
    metrics = runs.write_metrics(folder, metrics)
    write_report(folder, segmenter, metrics, pairs)
    return metrics


def fingerprint(pairs: Sequence[Pair]) -> str:
    """One file may hold every picture's polygons, so those stand in for it."""
    digest = hashlib.sha256()
    for picture, mask, shapes in pairs:
        for path in (picture, mask)[: 1 if isinstance(shapes, Labelled) else 2]:
            digest.update(read_bytes(path, DATA_SET_MB))
        if shapes is not None:
            labels = _as_stored(shapes.boxes) if isinstance(shapes, Labelled) else shapes.names
            digest.update(str(labels).encode())
    return digest.hexdigest()


def _as_stored(boxes: Sequence[Box]) -> str:
    """Stored runs hold the digest of this text, so it must not change as `Box` gains fields."""
    keys = ("name", "corners", "difficult", "crowd", "outline")
    each = (", ".join(f"{key}={getattr(box, key)!r}" for key in keys) for box in boxes)
    return f"[{', '.join(f'Box({fields})' for fields in each)}]"
