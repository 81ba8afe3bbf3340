"""Rank the images whose labels look wrong, by predictions that were made without them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError, require
from qd4v_core.models.defaults import PRESETS
from qd4v_core.progress import log, progress
from qd4v_core.storage.outputs import Outputs
from qd4v_tools import check
from qd4v_tools.console import Parser, PathLike, as_sources, as_text, find_config, named_bands
from qd4v_tools.tasks import model_kind

TASKS = check.TASKS[:3]
_OF_RUNS = dict(zip(("segmenter", "detector", "readout"), TASKS, strict=True))
_TABLE, _PAGE, _OVERLAYS = "suspects.csv", "suspects.html", "suspects"
_MOST_DRAWN, _MOST_SHOWN = 1000, 40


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
    from qd4v_core.pipeline.ranking import NOTHING, write_ranking
    from qd4v_core.reporting.reports import inline_image
    from qd4v_core.storage import ownership
    from qd4v_tools.checking.checks import folder_in, task_of

    folder, chosen = Path(work_dir), choose_device(device)
    require(task in (None, *TASKS), "--task", task, " or ".join(TASKS))
    require(folds is None or folds >= 2, "--folds", folds, "2 or more")
    if _TABLE not in ownership.Record(folder / ownership.OUTPUTS).read().files:
        require_apart(folder, [folder_in(str(data))], resume=True)
    if task is None and (folder / runs.MODEL).is_file():
        task = _OF_RUNS.get(str(model_kind(folder)))
    flags = {
        "data": str(data),
        "images": as_text(images),
        "masks": as_text(masks),
        "backbone": as_sources(backbone),
        "preset": preset,
        "folds": folds,
        "groups": None if groups is None else str(groups),
        "classes": None if classes is None else str(classes),
        "ignore_index": ignore_index,
        "drawn_on": drawn_on,
        "bands": named_bands(bands),
        "seed": seed,
    }
    given, options = {k: x for k, x in flags.items() if x is not None}, dict(cfg_options or {})
    task = task or task_of(
        str(data), options | {x: given[x] for x in ("images", "masks") if x in given}
    )
    if (folder / runs.MODEL).is_file() and _OF_RUNS.get(str(model_kind(folder))) == task:
        options = _as_the_run_read(folder / runs.MODEL, task, {*given, *options}) | options
    auditor = _auditor(task, given, options, chosen)
    count = sum(len(fold.report) for fold in auditor.folds)
    drawn = [f"{_OVERLAYS}/{rank:04}.jpg" for rank in range(1, min(count, _MOST_DRAWN) + 1)]

    with Outputs(folder, [_TABLE, _PAGE, *drawn], flag="--work-dir") as outputs:
        log.info(f"Predicting each of {count} images out of fold, on {chosen}.")
        suspects = sorted(auditor(), key=lambda x: (-x.finding.score, x.name))
        rows, shown = [], []
        for rank, (name, (score, reason), draw) in enumerate(progress(suspects, "Drawing")):
            overlay = drawn[rank] if rank < len(drawn) else ""
            row = {"file_name": name, "score": round(score, 3), "reason": reason}
            rows.append({**row, "overlay": overlay})
            if overlay:
                content = ownership.encode_image(image := draw(), "JPEG", quality=85)
                ownership.write_bytes(folder / overlay, content)
                shown += [inline_image(image, 1200)] if rank < _MOST_SHOWN else []
        stale = {x for x in outputs.record.files if x.startswith(f"{_OVERLAYS}/")} - set(drawn)
        outputs.record.remove(sorted(stale))
        doubted = sum(row["reason"] != NOTHING for row in rows)
        page = {"shown": shown, "doubted": doubted, "titles": auditor.titles}
        page["legend"] = getattr(auditor, "legend", {})  # of the classes' colours
        write_ranking(outputs, "suspects", rows, folds=len(auditor.folds), **page)
    log.info(f"{doubted} of {count} images stand out.")
    for row in rows[: min(doubted, 10)]:
        log.info(f"  {row['file_name']}: {row['reason']}")
    log.info(f"Table: {folder / _TABLE}\nPage: {folder / _PAGE}")
    return rows


# Each flag's key among the settings of each task's training command.
_SEGMENTATION = {
    "data": "dataset.root",
    "backbone": "model.backbone.source",
    "preset": "preset",
    "seed": "randomness.seed",
    **{
        x: f"dataset.{x}"
        for x in (
            "images",
            "masks",
            "folds",
            "groups",
            "classes",
            "ignore_index",
            "drawn_on",
            "bands",
        )
    },
}
_DETECTION = {
    "data": "QD4V.DATA.ROOT",
    "backbone": "QD4V.BACKBONES",
    "preset": "QD4V.PRESET",
    "seed": "SEED",
    **{x: f"QD4V.DATA.{x.upper()}" for x in ("images", "folds", "groups", "drawn_on", "bands")},
}
_READOUT = {
    x: x for x in ("data", "images", "backbone", "seed", "folds", "groups", "drawn_on", "bands")
}


def _as_the_run_read(model: Path, task: str, given: Collection[str]) -> dict[str, Any]:
    """The settings by which that run read its data and grouped its images."""
    from qd4v_core.settings import keys_of
    from qd4v_core.storage.tensor_files import read_tensors
    from qd4v_dense.data.masks.data import SETTINGS
    from qd4v_dense.data.masks.labels import Labels

    if task == "segmentation":
        from qd4v_dense.pixels.task.store import read_segmenter

        stored = read_segmenter(model)[1].to_dict()["dataset"]
        config = {f"dataset.{key}": x for key, x in stored.items()}
        others = {"root", "registered", "folds", "held_out", "seed", "split_by", "earlier_runs"}
        if {"classes", "ignore_index"} & {key.removeprefix("dataset.") for key in given}:
            others |= set(keys_of(Labels)) - {"ignore_index", "drawn_on", "numbers"}
        keys = [f"dataset.{key}" for key in SETTINGS if key not in others]
    elif task == "detection":
        config = read_tensors(model, "detector")[1]["config"]
        keys = [
            f"QD4V.DATA.{key}"
            for key in ("IMAGES", "SPLITS", "LAYOUT", "GROUPS", "DRAWN_ON", "BANDS")
        ]
    else:
        config = read_tensors(model, "readout")[1]["config"]
        keys = ["images", "groups", "drawn_on", "bands", "targets", "task"]
    return {key: config[key] for key in keys if config.get(key) not in (None, "", [], {})}


def _auditor(task: str, flags: dict[str, Any], options: dict[str, Any], device: Any) -> Any:
    keys = dict(zip(TASKS, (_SEGMENTATION, _DETECTION, _READOUT), strict=True))[task]
    for flag in (flag for flag in flags if flag not in keys):
        raise InputError(f"--{flag.replace('_', '-')} is not for {task}. Leave it out.")
    # Each of a detector's folds is a whole training, so it gets fewer and lighter ones.
    usual = {"folds": 3, "preset": "fast"} if task == "detection" else {"folds": 5}
    if task == "detection" and isinstance(flags.get("backbone"), str):
        flags["backbone"] = [flags["backbone"]]
    settings = {keys[flag]: x for flag, x in usual.items()} | options
    settings |= {keys[flag]: x for flag, x in flags.items()}
    if task == "segmentation":
        from qd4v_dense.pixels.task.review import Auditor as OfMasks
        from qd4v_tools.train_seg import DETAIL_CONFIG

        return OfMasks(find_config(DETAIL_CONFIG), settings, device)
    if task == "detection":
        from qd4v_dense.det.task.review import Auditor as OfBoxes
        from qd4v_tools.train_det import DEFAULT_CONFIG

        return OfBoxes(find_config(DEFAULT_CONFIG), settings, device)
    from qd4v_tools.linear_eval import read_settings
    from qd4v_tools.readout.review.labels import Auditor

    return Auditor(read_settings(None, options, {k: settings.get(k) for k in keys}), device)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("audit", __doc__)
    parser.common("--data", help="the labelled images, as training takes them", required=True)
    parser.common("--images", "--masks")
    parser.common("--work-dir", help="where results go: a new folder, or a run on the same data")
    parser.add_argument(
        "--task",
        choices=TASKS,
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
