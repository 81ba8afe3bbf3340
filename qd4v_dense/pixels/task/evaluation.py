"""Scores a segmenter, and writes ``metrics.json`` and ``report.html``."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import Runner

from qd4v_core import runs
from qd4v_core.data.fingerprints import with_settings
from qd4v_core.data.learnt import NothingUnseenError
from qd4v_core.data.roles import CARVED, Scored, Splitter, last_split
from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError, all_at_once, some
from qd4v_core.models.caching import MapCache
from qd4v_core.parallel.processes import Processes
from qd4v_core.progress import log
from qd4v_core.reporting.reports import headline, write_metrics
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.reporting.verdicts import as_matrix, folds_behind
from qd4v_dense.data.masks.data import examine, fingerprint_masks, layout_of, require_labelled
from qd4v_dense.data.masks.layouts import Found, Pair
from qd4v_dense.pixels.task.config import for_scoring, with_data
from qd4v_dense.pixels.task.intervals import intervals_of, resampler_of
from qd4v_dense.pixels.task.report import write_report
from qd4v_dense.pixels.task.store import Segmenter, load_segmenter
from qd4v_dense.seg.data.dataset import open_data
from qd4v_dense.seg.metric import QDMetric
from qd4v_dense.seg.running.runner import ReadAhead, loader_of, open_runner
from qd4v_dense.seg.tta import QDTTAModel

_ANY_LAYOUT: dict[str, Any] = {
    **dict.fromkeys(("images", "masks")),
    **dict.fromkeys(("picture_suffix", "mask_suffix"), ""),
    "split_names": {},
}


@dataclass(frozen=True)
class Reported:
    """What to score, which is a `part` of the data that the section `dataset` describes, or
    some of that part.
    """

    dataset: Any
    part: str
    chosen: Scored[Pair]
    found: Found

    def given_to(self, segmenter: Segmenter) -> Segmenter:
        return replace(segmenter, cfg=with_data(segmenter.cfg, self.dataset, self.part))


def evaluate_segmenter(
    run: Path, data: Path | None, device: str, tta: bool, reading: Mapping[str, Any]
) -> dict[str, Any]:
    """Scores with `tta`, or on other data or settings than the run's, go under ``evaluations/``."""
    chosen_device = choose_device(device)
    segmenter = load_segmenter(run)
    if tta and not segmenter.cfg.tta_pipeline:
        raise InputError(f"{run} was trained with no tta_pipeline in its config. Leave out --tta.")
    reported, stored = choose_reported(segmenter, run, data, reading), segmenter.cfg.dataset
    changed = {key: value for key, value in reading.items() if value != stored.get(key)}
    chosen, root = reported.chosen, Path(reported.dataset.root)
    digest, own = with_settings(chosen.fingerprint, changed), chosen.own and not (tta or changed)
    name = Path(stored.root if chosen.own else root).name
    with runs.evaluation(run, root, digest, chosen.split, own, "-tta" * tta) as folder:
        return score_stored(
            reported.given_to(segmenter), reported, folder, chosen_device, tta, name
        )


def find_data(
    segmenter: Segmenter, data: Path | None, reading: Mapping[str, Any]
) -> tuple[Any, Found]:
    """A ``dataset`` section, and what it names. `reading` has keys that override the run's."""
    dataset = copy.deepcopy(segmenter.cfg.dataset)
    if data is not None:  # other data may be laid out another way
        dataset.update(root=str(data.resolve()), layout="auto", registered={})
        if not layout_of(dataset).has_its_files():
            for key, value in _ANY_LAYOUT.items():
                dataset[key] = value
    dataset.update(reading)
    return dataset, open_data(dataset)


def choose_reported(
    segmenter: Segmenter,
    run: Path,
    data: Path | None,
    reading: Mapping[str, Any],
    needed: bool = True,
) -> Reported:
    """Checks them too. Unless they are `needed`, there may be none."""
    with all_at_once():
        dataset, found = find_data(segmenter, data, reading)
        if not found.splits:
            raise InputError(f"{dataset.root} has no {' or '.join(dataset.splits)} split. Add one.")
        try:
            chosen = found.splitter.to_score(found.splits, fingerprint_masks, segmenter.record, run)
        except NothingUnseenError:
            if needed:
                raise
            return Reported(dataset, last_split(found.splits), Scored([], "", "", False), found)
        require_labelled(*examine(found, {"reported": chosen.items}, dataset, images=True))
    is_part = chosen.split == CARVED and not segmenter.record.get("folds")
    part = "report" if is_part else last_split(found.splits)
    return Reported(dataset, part, chosen, found)


def score_stored(
    segmenter: Segmenter,
    reported: Reported,
    folder: Path,
    device: torch.device,
    tta: bool = False,
    name: str | None = None,
) -> dict[str, Any]:
    chosen, splitter = reported.chosen, reported.found.splitter
    segmenter.model.tile = "auto"
    model = QDTTAModel(segmenter.model) if tta else segmenter.model
    with tempfile.TemporaryDirectory() as scratch:
        cfg = for_scoring(segmenter.cfg, scratch, tta)
        if chosen.split == CARVED:  # of which `chosen` may hold more than the run's own part
            cfg.test_dataloader.dataset.part = "train"
        kept = nullcontext() if tta else MapCache(segmenter.model.backbone).in_use(exact=True)
        with open_runner(cfg, model, Processes(device), Path(scratch, runs.LOG)) as runner, kept:
            runner.test_loop.dataloader = loader_of(cfg, "test_dataloader", chosen.items)
            scored = score(runner)
    return write_results(segmenter, scored, chosen.items, splitter, chosen.split, folder, tta, name)


def score(runner: Runner) -> QDMetric:
    """Which holds the scores, and the masks that the report shows, in the first process."""
    metric = runner.test_evaluator.metrics[0]
    metric.for_report = True
    runner.test_loop.dataloader = ReadAhead(runner.test_loop.dataloader)
    runner.test()
    return metric


def write_results(
    segmenter: Segmenter,
    scored: QDMetric,
    pairs: Sequence[Pair],
    splitter: Splitter[Pair],
    split: str,
    folder: Path,
    tta: bool = False,
    data_name: str | None = None,
) -> dict[str, Any]:
    model, classes = segmenter.model, list(segmenter.cfg.dataset.classes)
    *each, fused = scored.summaries
    branches, record = dict(zip(model.fuser.names, each, strict=True)), segmenter.record
    resampler = resampler_of(scored, pairs, splitter, folds_behind(record, split))
    absent = [name for name, iou in zip(classes, fused["IoU"], strict=True) if iou is None]
    if absent:
        log.warning(f"Left out of the means, as no reported image shows them: {some(absent)}.")
    titles = branch_titles(model.fuser.names, model.backbone.extractor.sources)
    if model.backbone.fine_tuned and titles.get("baseline") == "baseline":
        log.info("This baseline was fine-tuned with the members. One backbone is a run of its own.")
    fit = {key: value for key, value in segmenter.record["fit"].items() if key != "subsets"}
    metrics = {
        "task": "segmentation",
        "split": split,
        "metric": scored.name,
        **headline({**branches, "fused": fused}, "mIoU"),
        "labelled_fraction": scored.coverage.labelled / scored.coverage.pixels,
        "weights": model.fuser.branch_weights(),
        "class_weights": {
            classes[label]: model.fuser.weights[:, label].tolist()
            for label in fit.pop("own_weights")
        },
        "classes": classes,
        "mask_values": list(segmenter.cfg.dataset.mask_values),
        "absent_classes": absent,
        "outputs": list(branches),
        "sources": model.backbone.extractor.sources,
        "pruned": model.fuser.pruned,
        "scores": {**branches, "fused": fused},
        "intervals": intervals_of(scored, model.fuser.names, resampler, folder),
        "confusion": as_matrix(scored.confusion, len(classes)),
        "cross_validation": record.get("cross_validation"),
        # A student's record has its teacher's.
        "learning_curve": None if "distilled" in fit else record.get("learning_curve"),
        "twins_left_out": segmenter.record.get("twins_left_out", 0),
        "backbone": model.backbone.spec.origin,
        "ensemble": model.backbone.spec.label,
        "data": data_name or Path(segmenter.cfg.dataset.root).name,
        "fit": {**fit, "fusion": model.fuser.settings.method},
        "tta": tta,
        "pictures": {**segmenter.record["pictures"], "report": len(pairs)},
    }
    metrics = write_metrics(folder, metrics)
    write_report(folder, segmenter, metrics, pairs, scored)
    return metrics
