"""``qd4v audit``: ranks any task's labels, by predictions that were made without them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qd4v_core.data.parts import Parts, pooled
from qd4v_core.errors import InputError
from qd4v_core.models.bank import Bank
from qd4v_core.parallel.processes import Processes
from qd4v_core.pipeline.folds import out_of_fold
from qd4v_core.pipeline.ranking import NOTHING, Suspect, write_ranking
from qd4v_core.pipeline.task import AnyTask, Labelled, Resources
from qd4v_core.pipeline.training import prepare
from qd4v_core.progress import log, progress
from qd4v_core.reporting.reports import inline_image
from qd4v_core.reporting.verdicts import OUT_OF_FOLD
from qd4v_core.storage.checkpoints import Checkpoints
from qd4v_core.storage.outputs import Outputs
from qd4v_core.storage.ownership import Folder, encode_image

TABLE = "suspects.csv"
_PAGE = "suspects.html"
_OVERLAYS = "suspects"
_MOST_DRAWN = 1000
_MOST_SHOWN = 40


def audit(task: AnyTask, settings: object, out: Path, device: torch.device) -> list[dict[str, Any]]:
    """Writes the table, its page and its overlays to `out`, and gives the table's rows."""
    processes = Processes(device)
    prepared = prepare(task, settings, processes, divide=_all_in_folds)
    data, model = prepared.data, prepared.model
    folds, items = prepared.parts.folds, prepared.parts.out_of_fold
    ranks = range(1, min(len(items), _MOST_DRAWN) + 1)
    overlays = [f"{_OVERLAYS}/{rank:04}.jpg" for rank in ranks]

    with Outputs(out, [TABLE, _PAGE, *overlays], flag="--work-dir") as folder:
        log.info(f"Predicting each of {len(items)} images out of fold, on {device}.")
        with Checkpoints.temporary() as checkpoints:
            resources = Resources[Any](processes, Bank(), checkpoints)
            seen = out_of_fold(task, model, data, folds, resources, task.inspect)
        found = task.audit(model, data, items, seen)
        suspects = sorted(found.suspects, key=lambda x: (-x.finding.score, x.name))
        rows, shown = _draw(suspects, overlays, folder)
        earlier = {name for name in folder.record.files if name.startswith(f"{_OVERLAYS}/")}
        folder.record.remove(sorted(earlier - set(overlays)))
        doubted = sum(row["reason"] != NOTHING for row in rows)
        write_ranking(
            folder,
            "suspects",
            rows,
            folds=len(folds),
            shown=shown,
            doubted=doubted,
            titles=found.titles,
            legend=found.legend,
        )
    log.info(f"{doubted} of {len(items)} images stand out.")
    for row in rows[: min(doubted, 10)]:
        log.info(f"  {row['file_name']}: {row['reason']}")
    log.info(f"Table: {out / TABLE}\nPage: {out / _PAGE}")
    return rows


def _all_in_folds(data: Labelled[Any]) -> Parts[Any]:
    """An audit reports no score, so its folds take in the test split too. The model is still
    chosen for the other splits, as training would choose it, and so shares its cached maps.
    """
    items = pooled(data.splits, data.splitter.source_of)
    folds = data.splitter.in_folds(items)
    if not all(data.can_learn_from(fold.fit) for fold in folds):
        raise InputError(
            f"{data.splitter.root} has too few different labels for {len(folds)} folds: one would "
            "have nothing to learn. Label more images."
        )
    others = {name: own for name, own in data.splits.items() if name != "test"}
    fit = pooled(others, data.splitter.source_of) or items
    return Parts(fit, [], items[len(fit) :], OUT_OF_FOLD, folds)


def _draw(
    suspects: Sequence[Suspect], overlays: Sequence[str], folder: Folder
) -> tuple[list[dict[str, Any]], list[str]]:
    """Writes the `overlays`. Gives the table's rows, and the first overlays for the page."""
    rows, shown = [], []
    for rank, suspect in enumerate(progress(suspects, "Drawing")):
        score, reason = suspect.finding
        row = {"file_name": suspect.name, "score": round(score, 3), "reason": reason, "overlay": ""}
        if rank < len(overlays):
            image = suspect.draw()
            row["overlay"] = overlays[rank]
            folder.write(overlays[rank], encode_image(image, "JPEG", quality=85))
            if rank < _MOST_SHOWN:
                shown.append(inline_image(image, 1200))
        rows.append(row)
    return rows, shown
