"""Runs that are made from another: by pruning, which is here, or by distilling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qd4v_core import runs
from qd4v_core.data.learnt import learnt_under
from qd4v_core.data.placement import require_apart
from qd4v_core.data.split_records import SplitRecord, read_splits
from qd4v_core.errors import InputError
from qd4v_core.pipeline.evaluation import Unseen, choose_unseen, score
from qd4v_core.pipeline.storing import load_model, save_model, write_files
from qd4v_core.pipeline.task import AnyTask
from qd4v_core.progress import log
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.storage import work_dirs
from qd4v_core.storage.ownership import Folder


def prune(
    task: AnyTask,
    run: Path,
    keep: int,
    work_dir: Path,
    data: Path | None,
    device: torch.device,
    overwrite: bool,
) -> dict[str, Any]:
    """Nothing is fitted again: each subset's weights were fitted with the run's."""
    whole = load_model(task, run)
    about, subsets = task.describe(whole), task.subsets(whole)
    if not subsets:
        raise InputError(
            f"{run} has one head, on one branch or on several branches' features, so none can be "
            "dropped. Train again with fewer branches."
        )
    best = next((row for row in subsets if len(row["branches"]) == keep), None)
    if best is None:
        most = max(len(row["branches"]) for row in subsets)
        raise InputError(f"--keep is {keep}, but {run} fuses {most}. Pass from 1 to {most}.")
    work_dirs.check_free(work_dir, task.pruned_run, overwrite=overwrite, inputs=[run / runs.MODEL])
    require_apart(work_dir, [data or about.data])
    pruned = task.keep(whole, best)
    within = [row for row in subsets if set(row["branches"]) <= set(best["branches"])]
    pruned.record["fit"].update(subsets=within, pruned_from=list(about.branches))
    unseen = choose_unseen(task, pruned, run, data, {}, needed=False)

    with work_dirs.own_run(work_dir, task.pruned_run, overwrite=overwrite) as folder:
        titles = branch_titles(about.branches, about.sources)
        kept = ", ".join(titles[name] for name in best["branches"])
        if about.metric in best:
            log.info(f"Keeping {kept}: {best[about.metric]:.1f} {about.metric} held out.")
        else:
            log.info(f"Keeping {kept}, by their weights.")
        write_splits(run, unseen, folder)
        return finish(task, unseen, device, folder)


def write_splits(
    source: Path,
    unseen: Unseen,
    run: Folder,
    more: Sequence[Any] = (),
    unlabelled: Sequence[Path] = (),
) -> None:
    """The `run` learns from all that `source` did, from `more` items, and from `unlabelled`."""
    splitter = unseen.examined.data.splitter
    reported, added = splitter.names(unseen.chosen.items), splitter.names(more)
    earlier = read_splits(source) or SplitRecord([], [], [])
    learnt = learnt_under(splitter.root, earlier, [*reported, *added]) or earlier.learnt
    known = set(learnt)
    fit = learnt[: len(earlier.fit)] + [name for name in added if name not in known]
    held_out = learnt[len(earlier.fit) :]
    derived = earlier._replace(fit=fit, held_out=held_out, report=reported, folds=())
    run.write(runs.SPLITS, derived.under(splitter.root, unlabelled).as_json())


def finish(task: AnyTask, unseen: Unseen, device: torch.device, run: Folder) -> dict[str, Any]:
    """Saves and scores the model of `unseen`, whose own images those become."""
    model = unseen.examined.model
    model.record["report_fingerprint"] = unseen.chosen.fingerprint
    model.record.pop("cross_validation", None)  # which is of another model
    write_files(run, task.config_files(model))
    save_model(task, model, run)
    return score(task, unseen, device, run)
