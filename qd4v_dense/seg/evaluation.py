"""Scores a segmenter, and writes ``metrics.json`` and ``report.html``."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.runner import Runner

from qd4v_dense.layouts import Layout, Pair
from qd4v_dense.seg.dataset import describe
from qd4v_dense.seg.report import write_report
from qd4v_dense.seg.runner import open_runner
from qd4v_dense.seg.store import Segmenter, load_segmenter
from qd4v_dense.splits import SPLITS
from qd4v_pretrain import runs
from qd4v_pretrain.devices import choose_device
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log


def evaluate_segmenter(run: Path, data: Path | None, device: str) -> dict[str, Any]:
    """Scores on other pictures than the run's own go under ``evaluations/``."""
    chosen_device = choose_device(device)
    segmenter = load_segmenter(run)
    cfg = copy.deepcopy(segmenter.cfg)
    if data is not None:
        cfg.dataset.update(root=str(data.resolve()))
        if not _has_folders(describe(cfg.dataset)[0]):  # other data may be laid out another way
            cfg.dataset.update(images=None, masks=None, picture_suffix="", mask_suffix="")
    layout, labels = describe(cfg.dataset)

    part = next(name for name in SPLITS[::-1] if name in layout.folders())
    pairs, split = layout.pairs(part), "all" if part == "train" else part
    own = segmenter.record["report_fingerprint"]
    if part == "train" and len(pairs) > 2 and fingerprint((parts := layout.parts()).report) == own:
        part, pairs, split = "report", parts.report, parts.report_split
    labels.check({"reported": pairs})
    folder = run
    if (found := fingerprint(pairs)) != own:
        folder = runs.evaluation_folder(run, Path(layout.root), found)
        log.info("These are not the pictures that the run reported on, so its results are kept.")

    cfg.test_dataloader.dataset.update(cfg.dataset, part=part)
    with tempfile.TemporaryDirectory() as scratch:
        cfg.update(work_dir=scratch, default_scope="mmseg", test_cfg={"type": "TestLoop"})
        with open_runner(cfg, segmenter.model, chosen_device, Path(scratch, runs.LOG)) as runner:
            return score_and_report(segmenter, runner, pairs, split, folder)


def score_and_report(
    segmenter: Segmenter, runner: Runner, pairs: Sequence[Pair], split: str, folder: Path
) -> dict[str, Any]:
    runner.test()
    *summaries, fused = runner.test_evaluator.metrics[0].summaries
    backbone, classes = segmenter.model.backbone, list(segmenter.cfg.dataset.classes)
    outputs = dict(zip(backbone.output_names, summaries, strict=True))
    absent = [name for name, iou in zip(classes, fused["IoU"], strict=True) if iou is None]
    if absent:
        log.warning(
            f"Left out of the means, as no reported picture shows them: {', '.join(absent)}."
        )
    metrics = {
        "task": "segmentation",
        "split": split,
        "metric": "mIoU",
        "fused": fused["mIoU"],
        "baseline": outputs["baseline"]["mIoU"] if "baseline" in outputs else None,
        "members": [scores["mIoU"] for name, scores in outputs.items() if name != "baseline"],
        "weights": segmenter.model.decode_head.heads.weights.tolist(),
        "classes": classes,
        "absent_classes": absent,
        "outputs": list(outputs),
        "scores": {**outputs, "fused": fused},
        "backbone": backbone.spec.origin,
        "fit": segmenter.record["fit"],
        "pictures": {**segmenter.record["pictures"], "report": len(pairs)},
    }
    metrics = runs.write_metrics(folder, metrics)
    write_report(folder, segmenter, metrics, pairs)
    return metrics


def fingerprint(pairs: Sequence[Pair]) -> str:
    return runs.fingerprint([path for pair in pairs for path in pair])


def _has_folders(layout: Layout) -> bool:
    try:
        layout.folders()
    except InputError:
        return False
    return True
