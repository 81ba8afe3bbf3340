"""What a run that is made from another, by pruning or distilling, records of its images."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from qd4v_core.data.learnt import learnt_under
from qd4v_core.data.split_records import SplitRecord, read_splits


def derive_splits(
    run: Path,
    root: Path,
    reported: Sequence[str],
    more: Sequence[str] = (),
    unlabelled: Iterable[Path] = (),
) -> SplitRecord:
    """It has learnt from all that `run` did, from `more` under `root`, and from `unlabelled`."""
    source = read_splits(run) or SplitRecord([], [], [])
    learnt = learnt_under(root, source, [*reported, *more]) or source.learnt
    fit, held_out = learnt[: len(source.fit)], learnt[len(source.fit) :]
    known = set(learnt)
    fit += [name for name in more if name not in known]
    derived = source._replace(fit=fit, held_out=held_out, report=reported, folds=())
    return derived.under(root, unlabelled)
