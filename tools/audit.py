"""Rank the images whose labels look wrong, by predictions that were made without them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import require
from qd4v_core.models.defaults import PRESETS
from qd4v_tools import check
from qd4v_tools.console import Parser, PathLike
from qd4v_tools.tasks import TASKS, given, model_kind, options_of, task_named


def audit(
    *,
    data: PathLike,
    work_dir: PathLike,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    task: str | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    preset: str | None = None,
    folds: int | None = None,
    groups: PathLike | None = None,
    classes: PathLike | None = None,
    ignore_index: int | str | Sequence[int | str] | None = None,
    drawn_on: str | None = None,
    bands: Sequence[int] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Write ``suspects.csv``, its page and its overlays to `work_dir`, and give its rows."""
    from qd4v_core import runs
    from qd4v_core.data.placement import require_apart
    from qd4v_core.devices import choose_device
    from qd4v_core.pipeline import auditing
    from qd4v_core.pipeline.storing import read_stored
    from qd4v_core.storage.ownership import OUTPUTS, Record
    from qd4v_tools.checking.checks import folder_in, task_of

    folder, chosen_device = Path(work_dir), choose_device(device)
    kinds = {entry.title: kind for kind, entry in TASKS.items()}
    require(task in (None, *kinds), "--task", task, " or ".join(kinds))
    require(folds is None or folds >= 2, "--folds", folds, "2 or more")
    if auditing.TABLE not in Record(folder / OUTPUTS).read().files:
        require_apart(folder, [folder_in(str(data))], resume=True)
    flags = given(
        data=data,
        images=images,
        masks=masks,
        backbone=backbone,
        preset=preset,
        folds=folds,
        groups=groups,
        classes=classes,
        ignore_index=ignore_index,
        drawn_on=drawn_on,
        bands=bands,
        seed=seed,
    )
    kind_of_run = model_kind(folder) if (folder / runs.MODEL).is_file() else None
    if task is not None:
        kind = kinds[task]
    elif kind_of_run is not None:
        kind = kind_of_run
    else:
        reading = {**(cfg_options or {}), **given(images=images, masks=masks)}
        kind = kinds[task_of(str(data), reading)]
    audited, options = task_named(kind), options_of(kind, flags, cfg_options)
    assumed = options_of(kind, TASKS[kind].to_audit, None)
    if kind == kind_of_run:
        assumed |= audited.data_options(read_stored(audited, folder / runs.MODEL), options)
    settings = audited.configure(None, assumed | options, chosen_device)
    return auditing.audit(audited, settings, folder, chosen_device)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("audit", __doc__)
    parser.common("--data", help="the labelled images, as training takes them", required=True)
    parser.common("--images", "--masks")
    parser.common("--work-dir", help="where results go: a new folder, or a run on the same data")
    parser.add_argument(
        "--task",
        choices=[entry.title for entry in TASKS.values()],
        help="default: that of the run in --work-dir, or the first that the data fits",
    )
    parser.common("--backbone", action="append", help="as for training; it may be repeated")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help="how much time each fold gets; left out, `default`, and `fast` for boxes",
    )
    parser.common("--folds", help="default: 5, and 3 for boxes")
    parser.add_argument("--classes", metavar="FILE", help="as for train-seg")
    parser.common("--groups", "--ignore-index", "--drawn-on", "--bands", "--seed", "--device")
    parser.common("--cfg-options", help="settings, as the task's training command takes them")
    return parser.run(audit, argv, check.parse_options)


if __name__ == "__main__":
    raise SystemExit(main())
