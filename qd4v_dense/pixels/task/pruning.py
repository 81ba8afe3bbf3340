"""``qd4v prune``: a new run with only the branches that did best together on held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qd4v_core import runs
from qd4v_core.data.derived_runs import derive_splits
from qd4v_core.data.learnt import write_without_score
from qd4v_core.data.placement import require_apart
from qd4v_core.devices import choose_device
from qd4v_core.errors import InputError
from qd4v_core.progress import log
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.pixels.task.config import with_branches
from qd4v_dense.pixels.task.evaluation import Reported, choose_reported, score_stored
from qd4v_dense.pixels.task.store import (
    Segmenter,
    build_model,
    load_segmenter,
    save_segmenter,
    write_config,
)


def prune_segmenter(
    run: Path, keep: int, work_dir: Path, data: Path | None, *, device: str, overwrite: bool
) -> dict[str, Any]:
    chosen_device = choose_device(device)
    whole = load_segmenter(run)
    subsets = whole.record["fit"]["subsets"]
    if not subsets:
        raise InputError(
            f"{run} has one head, on one branch or on several branches' features, so none can be "
            "dropped. Train again with fewer model.backbone.branches."
        )
    best = next((row for row in subsets if len(row["outputs"]) == keep), None)
    if best is None:
        most = len(subsets[-1]["outputs"])
        raise InputError(f"--keep is {keep}, but {run} fuses {most}. Pass from 1 to {most}.")
    runs.check_free(work_dir, "prune", overwrite=overwrite, inputs=[run / runs.MODEL])
    require_apart(work_dir, [data or whole.cfg.dataset.root])
    pruned = keep_branches(whole, best)
    reported = choose_reported(pruned, run, data, {}, needed=False)
    pruned = reporting_on(pruned, reported)

    with runs.own_run(work_dir, "prune", overwrite=overwrite) as folder:
        titles = branch_titles(whole.model.fuser.names, whole.model.backbone.extractor.sources)
        kept = ", ".join(titles[name] for name in best["outputs"])
        log.info(f"Keeping {kept}: {best['mIoU']:.1f} mIoU held out.")
        write_splits(run, reported, folder)
        write_config(pruned, folder)
        save_segmenter(pruned, folder)
        return score_derived(pruned, reported, folder, chosen_device)


def reporting_on(segmenter: Segmenter, reported: Reported) -> Segmenter:
    """For a new run, whose own these images become."""
    record = {**segmenter.record, "report_fingerprint": reported.chosen.fingerprint}
    record.pop("cross_validation", None)  # which is of another model
    return replace(reported.given_to(segmenter), record=record)


def write_splits(
    source: Path,
    reported: Reported,
    run: Path,
    more: Sequence[Pair] = (),
    unlabelled: Sequence[Path] = (),
) -> None:
    """For a `run` that is made from `source`, and learns from `more` and from `unlabelled`."""
    splitter = reported.found.splitter
    scored, learnt = splitter.names(reported.chosen.items), splitter.names(more)
    derive_splits(source, splitter.root, scored, learnt, unlabelled).write(run)


def score_derived(
    segmenter: Segmenter, reported: Reported, run: Path, device: torch.device
) -> dict[str, Any]:
    """The contents of ``metrics.json``, for a `run` that is made from another."""
    if reported.chosen.items:
        return score_stored(segmenter, reported, run, device)
    classes = segmenter.cfg.dataset.classes
    return write_without_score(run, "segmentation", "mIoU", classes, segmenter.record)


def keep_branches(whole: Segmenter, subset: Mapping[str, Any]) -> Segmenter:
    """Nothing is fitted again: each subset's weights were fitted with the run's."""
    old, names = whole.model, subset["outputs"]
    kept = [old.fuser.names.index(name) for name in names]
    pairs = zip(names, kept, strict=True)
    cfg = with_branches(
        whole.cfg, [x if x == "baseline" else old.backbone.chosen[i] for x, i in pairs]
    )
    model = build_model(cfg).eval()
    model.backbone.extractor.copy_weights(old.backbone.extractor)
    for position, index in enumerate(kept):
        model.decoders[position].load_state_dict(old.decoders[index].state_dict())
    weights = torch.tensor(subset["weights"])[:, None].expand_as(model.fuser.weights)
    model.fuser.load_state_dict({**old.fuser.state_dict(), "weights": weights})

    fit = whole.record["fit"]
    within = [row for row in fit["subsets"] if set(row["outputs"]) <= set(names)]
    fit = {**fit, "subsets": within, "own_weights": [], "pruned_from": old.fuser.names}
    if "calibration" in subset:
        fit["calibration"] = subset["calibration"]
    return Segmenter(model, cfg, {**whole.record, "fit": fit})
