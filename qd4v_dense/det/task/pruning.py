"""``qd4v prune``: a new run with only the detectors that did best together on held-out images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qd4v_core import runs
from qd4v_core.data.derived_runs import derive_splits
from qd4v_core.data.learnt import NothingUnseenError, write_without_score
from qd4v_core.data.placement import require_apart
from qd4v_core.data.roles import Scored
from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.storage.checkpoints import FORMAT, write_checkpoint
from qd4v_dense.det.rcnn import QDRCNN
from qd4v_dense.det.task.evaluation import choose_reported, score_and_report
from qd4v_dense.det.task.reading import splitter_of
from qd4v_dense.det.task.store import Detector, load_detector, save_detector


def prune_detector(
    run: Path, keep: int, work_dir: Path, data: Path | None, *, device: str, overwrite: bool
) -> dict[str, Any]:
    chosen_device = choose_device(device)
    whole = load_detector(run)
    if (count := len(whole.model.detectors)) == 1:
        raise InputError(f"{run} has one detector, so none can be dropped.")
    subsets = whole.record["fit"].get("subsets") or _by_weight(whole)
    best = next((row for row in subsets if len(row["outputs"]) == keep), None)
    if best is None:
        most = min(count, len(subsets))
        raise InputError(f"--keep is {keep}, but {run} fuses {most}. Pass from 1 to {most}.")
    runs.check_free(work_dir, runs.PRUNE_A_DETECTOR, overwrite=overwrite, inputs=[run / runs.MODEL])
    require_apart(work_dir, [data or whole.cfg.QD4V.DATA.ROOT or None])
    pruned = keep_detectors(whole, best)
    settings = pruned.cfg.QD4V.DATA
    try:
        chosen, rule = choose_reported(pruned, run, data)
    except NothingUnseenError:
        chosen, rule = Scored([], "", "", False), settings.RULE
    settings.RULE, pruned.record["report_fingerprint"] = rule, chosen.fingerprint

    with runs.own_run(work_dir, runs.PRUNE_A_DETECTOR, overwrite=overwrite) as folder:
        score = f": {best['AP']:.1f} AP held out" if "AP" in best else ", by their weights"
        backbone = whole.model.backbone
        titles = branch_titles(backbone.branch_names, backbone.extractor.sources)
        log.info(f"Keeping {', '.join(titles[name] for name in best['outputs'])}{score}.")
        splitter = splitter_of(pruned.cfg, {chosen.split: chosen.items})
        derive_splits(run, splitter.root, splitter.names(chosen.items)).write(folder)
        runs.write_text(folder / "config.yaml", pruned.cfg.dump(allow_unicode=True))
        save_detector(pruned, folder)
        weights = {"model": pruned.model.state_dict(), "qd4v": {"format": FORMAT}}
        write_checkpoint(folder / runs.D2_MODEL, weights)
        if not chosen.items:
            return write_without_score(folder, "detection", "AP", pruned.classes, pruned.record)
        pruned.model.to(chosen_device)
        return score_and_report(pruned, chosen.items, chosen.split, rule, folder)


def keep_detectors(whole: Detector, subset: Mapping[str, Any]) -> Detector:
    """Nothing is fitted again: each subset's weights were fitted with the run's."""
    old, names, cfg = whole.model, subset["outputs"], whole.cfg.clone()
    kept = [old.backbone.branch_names.index(name) for name in names]
    cfg.QD4V.BRANCHES = ",".join(name.replace(" ", "") for name in names)
    cfg.QD4V.BACKBONE, cfg.QD4V.BACKBONES, cfg.MODEL.WEIGHTS = "", (), ""
    model = QDRCNN(cfg).eval()
    model.backbone.extractor.copy_weights(old.backbone.extractor)
    for detector, index in zip(model.detectors, kept, strict=True):
        detector.load_state_dict(old.detectors[index].state_dict())
    if model.quantiser is not None and old.quantiser is not None:
        model.quantiser.copy_from(old.quantiser)
    state = model.fusion.state_dict()
    state |= {name: torch.tensor(subset[name]) for name in state if name in subset}
    state |= {"overlap": old.fusion.overlap, "calibration": old.fusion.calibration[kept]}
    model.fusion.load_state_dict(state)

    fit = whole.record["fit"]
    fit = {
        **fit,
        "calibration": model.fusion.calibration.tolist(),
        **{key: subset[key] for key in ("threshold", "class_calibration") if key in subset},
        "subsets": [x for x in fit.get("subsets", ()) if set(x["outputs"]) <= set(names)],
        "pruned_from": old.backbone.branch_names,
    }
    return Detector(model, cfg, {**whole.record, "fit": fit, "cross_validation": None})


def _by_weight(detector: Detector) -> list[dict[str, Any]]:
    """For a run of format 1, which recorded no subsets: the heaviest, in the same proportions."""
    names, weights = detector.model.backbone.branch_names, detector.model.fusion.weights
    order = weights.argsort(descending=True, stable=True).tolist()
    each = [sorted(order[:count]) for count in range(1, len(order) + 1)]
    return [
        {"outputs": [names[i] for i in x], "weights": (weights[x] / weights[x].sum()).tolist()}
        for x in each
    ]
