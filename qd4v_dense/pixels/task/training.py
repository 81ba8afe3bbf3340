"""``qd4v train-seg``: check everything, fit, save, score and report."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.runner import Runner

from qd4v_core import runs
from qd4v_core.data.learnt import write_without_score
from qd4v_core.data.roles import last_split
from qd4v_core.models.caching import MapCache
from qd4v_core.parallel.processes import Processes, join_processes
from qd4v_core.progress import in_full, in_words, log
from qd4v_core.reporting.learning_curves import among_groups
from qd4v_core.reporting.score_tables import branch_titles
from qd4v_core.stopping import stopping_cleanly
from qd4v_core.storage.checkpoints import Keeper
from qd4v_dense.data.masks.data import fingerprint_masks
from qd4v_dense.data.prelabels.origin import CLASS_NUMBERS, class_numbers
from qd4v_dense.pixels.costs import seconds_needed
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.task.config import for_training, read_config
from qd4v_dense.pixels.task.evaluation import score, write_results
from qd4v_dense.pixels.task.folds import cross_validate, describe_folds
from qd4v_dense.pixels.task.options import uses_solver
from qd4v_dense.pixels.task.preparation import SegmenterSetup, prepare
from qd4v_dense.pixels.task.store import Segmenter, save_segmenter, write_config
from qd4v_dense.seg.fitting import FIT_RECORD, is_linear
from qd4v_dense.seg.metric import QDMetric
from qd4v_dense.seg.running.resuming import Saver
from qd4v_dense.seg.running.runner import open_runner


def train_segmenter(
    config: Path,
    options: Mapping[str, Any],
    run: Path,
    *,
    device: str,
    amp: bool,
    max_side: int | None,
    overwrite: bool,
    resume: bool,
) -> dict[str, Any]:
    """Under torchrun, the first process owns the run, and the others give an empty result."""
    # The run outlives the processes, whose end puts back the log's level as they found it.
    with in_full(), ExitStack() as owned:
        with join_processes(device) as processes:
            with processes.together():
                written = read_config(config, options, processes.device if amp else None, max_side)
            setup = prepare(written, config, run, processes, overwrite=overwrite, resume=resume)
            cfg, model, parts = setup.cfg, setup.model, setup.parts
            segmenter, model.tile = Segmenter(model, cfg, setup.record or {}), "auto"
            with processes.together():
                if processes.main:
                    owned.enter_context(
                        runs.own_run(run, "train-seg", overwrite=overwrite, resume=resume)
                    )
                    setup.found.splitter.record(parts).write(run)
                    write_config(segmenter, run)
            _announce(setup, processes)

            done = (setup.record is not None, setup.checkpoint is not None)
            working = for_training(cfg, processes.count, *done)
            cache, scored = MapCache(model.backbone), QDMetric()
            with open_runner(working, model, processes, run / runs.LOG, setup.checkpoint) as runner:
                if setup.record is None:
                    if parts.folds:
                        with cache.in_use(exact=is_linear(model)):
                            scored = cross_validate(cfg, model, parts.folds)
                    _train(runner, setup, run, processes, cache)
                    with processes.together():
                        if processes.main:
                            fit = runner.message_hub.get_info(FIT_RECORD)
                            _announce_pruned(model)
                            segmenter.record.update(_describe_fit(fit, setup, scored))
                            save_segmenter(segmenter, run)
                if parts.report:
                    with cache.in_use(exact=True):
                        scored = score(runner)
        if not processes.main:
            return {}
        if not (reported := parts.report or parts.out_of_fold):
            classes = cfg.dataset.classes
            return write_without_score(run, "segmentation", "mIoU", classes, segmenter.record)
        return write_results(
            segmenter, scored, reported, setup.found.splitter, parts.report_split, run
        )


def _train(
    runner: Runner, setup: SegmenterSetup, run: Path, processes: Processes, cache: MapCache
) -> None:
    if uses_solver(cfg := setup.cfg):
        with cache.in_use(exact=is_linear(setup.model)):
            runner.train()
        return
    interval = ((cfg.get("default_hooks") or {}).get("checkpoint") or {}).get("interval", -1)
    with stopping_cleanly() as stop:
        runner.register_hook(Saver(Keeper(run, setup.identity), interval, processes, stop))
        runner.train()


def _announce_pruned(model: Any) -> None:
    titles = branch_titles(model.fuser.names, model.backbone.extractor.sources)
    if names := [titles[name] for name in model.fuser.pruned]:
        log.info(
            f"The fusion gives no weight to {', '.join(names)}. Such a branch is scored for the "
            "report, and is not computed for a prediction."
        )


def _announce(setup: SegmenterSetup, processes: Processes) -> None:
    cfg = setup.cfg
    parts, backbone = setup.parts, setup.model.backbone
    how = "Fitting by the solver" if is_linear(setup.model) else "Training on kept features"
    if not uses_solver(cfg):
        batch = cfg.train_dataloader.batch_size * (1 if cfg.get("share_batch") else processes.count)
        how = f"{'Fine-tuning' if backbone.fine_tuned else 'Fitting'} in batches of {batch}"
    titles = branch_titles(backbone.branch_names, backbone.extractor.sources)
    log.info(
        f"{len(cfg.dataset.classes)} classes. {parts} "
        f"Branches: {', '.join(titles.values())}. {how} on {processes}."
    )
    if cfg.get("preset") and setup.record is None:
        _announce_choices(setup, processes)
    if setup.checkpoint is not None:
        log.info(f"Resuming after iteration {setup.checkpoint['meta']['iter']}.")
    elif setup.record is not None:
        log.info("This run is fitted already, so it is only scored.")


def _announce_choices(setup: SegmenterSetup, processes: Processes) -> None:
    cfg, data, settings = setup.cfg, setup.profile, SolverSettings.of(setup.cfg.train_cfg)
    model, lender = setup.model.to(processes.device), cfg.model.backbone.get("detail")
    seconds = seconds_needed(model, data.size, setup.parts, settings, processes.count)
    log.info(
        f"The preset '{cfg.preset}' chose for {data.images} images of about {data.size[1]}x"
        f"{data.size[0]}, whose labels are {'thin' if data.thin else 'broad'}: heads at stride "
        f"{cfg.model.decode_head.stride}, {settings.steps} steps, and "
        f"{'a mirrored view of each image' if settings.flip else 'no mirrored views'}. "
        + f"The early levels of {lender} give the ViTs their detail. " * isinstance(lender, str)
        + "The first ViT gives the others its last level. "
        * bool(cfg.model.backbone.get("context"))
        + f"This will take about {in_words(seconds)}, or less if features are in the cache."
    )


def _describe_fit(
    fit: Mapping[str, Any], setup: SegmenterSetup, out_of_fold: QDMetric
) -> dict[str, Any]:
    parts, splits, model = setup.parts, setup.found.splits, setup.model
    record: dict[str, Any] = {
        "fit": {**fit, "fine_tuned": model.backbone.fine_tuned},
        "pictures": {"fit": len(parts.fit), "held_out": len(parts.held_out)},
        "report_fingerprint": fingerprint_masks(parts.report or splits[last_split(splits)]),
        "twins_left_out": len(parts.left_out),
        "identity": setup.identity,
        CLASS_NUMBERS: class_numbers(pair.shapes for pair in parts.fit),
    }
    curve = record["fit"].pop("learning_curve", None)
    record["learning_curve"] = curve and among_groups(
        curve, setup.found.splitter.groups_of(parts.held_out)
    )
    if parts.folds:
        record["cross_validation"] = describe_folds(
            out_of_fold, model.fuser.names, parts.folds, setup.found.splitter
        )
        record["folds"] = 0 if parts.report else len(parts.folds)
    return record
