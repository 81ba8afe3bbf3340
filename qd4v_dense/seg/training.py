"""``qd4v train-seg``: check everything, fit, save, score and report."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from qd4v_dense.fitting import SolverSettings
from qd4v_dense.layouts import Pair
from qd4v_dense.seg.config import LOADERS, bind_data, read_config, uses_solver
from qd4v_dense.seg.dataset import describe
from qd4v_dense.seg.evaluation import fingerprint, score_and_report
from qd4v_dense.seg.loop import FIT_RECORD, budget, require_finite
from qd4v_dense.seg.resuming import resume_point
from qd4v_dense.seg.runner import open_runner
from qd4v_dense.seg.store import Segmenter, build_model, save_segmenter
from qd4v_dense.splits import Parts
from qd4v_pretrain import runs
from qd4v_pretrain.devices import choose_device, seed_torch
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log


def train_segmenter(
    config: Path,
    options: Mapping[str, Any],
    work_dir: Path,
    *,
    device: str,
    overwrite: bool,
    resume: bool,
) -> dict[str, Any]:
    chosen_device = choose_device(device)
    cfg = read_config(config, options)
    seed = cfg.setdefault("randomness", {}).setdefault("seed", 0)
    seed_torch(seed)
    bind_data(cfg, seed)
    layout, labels = describe(cfg.dataset)
    parts = layout.parts()
    source = Path(str(cfg.model.backbone.get("source")))
    inputs = [source, source / runs.ENSEMBLE]
    runs.check_free(work_dir, overwrite=overwrite, resume=resume, inputs=inputs)
    if resume:
        runs.require_kind(work_dir, "segmentation")
    model = _dry_run(cfg, config)
    checkpoint = resume_point(work_dir, model, solver=uses_solver(cfg)) if resume else None
    _check_data(cfg, parts)

    with runs.own_run(work_dir, overwrite=overwrite, resume=resume) as run:
        cfg.work_dir = str((run / "mmengine").resolve())
        runs.write_text(run / "config.py", cfg.pretty_text)
        log.info(
            f"{len(labels.classes)} classes. Pictures: {len(parts.fit)} to fit, "
            f"{len(parts.held_out)} held out, {len(parts.report)} to report on "
            f"({parts.report_split}). Outputs: {', '.join(model.backbone.output_names)}. "
            f"Fitting by {'the solver' if uses_solver(cfg) else 'SGD'} on {chosen_device}."
        )
        working = copy.deepcopy(cfg)
        hooks = working.setdefault("default_hooks", {})
        if hooks.get("checkpoint"):
            hooks["checkpoint"]["out_dir"] = str((run / runs.CHECKPOINTS).resolve())
        if checkpoint is not None:
            log.info(f"Resuming from {checkpoint}.")
            working.update(resume=True, load_from=str(checkpoint))
        with open_runner(working, model, chosen_device, run / runs.LOG) as runner:
            runner.train()
            record = {
                "fit": runner.message_hub.get_info(FIT_RECORD),
                "pictures": {"fit": len(parts.fit), "held_out": len(parts.held_out)},
                "report_fingerprint": fingerprint(parts.report),
            }
            segmenter = Segmenter(model, cfg, record)
            save_segmenter(segmenter, run)
            return score_and_report(segmenter, runner, parts.report, parts.report_split, run)


def _dry_run(cfg: Config, config: Path) -> Any:
    """Build all that can be built without a work directory, and give the model."""
    name = "model"
    try:
        model = build_model(cfg)
        with DefaultScope.overwrite_default_scope("mmseg"):
            for name in LOADERS:
                loader = Runner.build_dataloader(cfg[name])
                if uses_solver(cfg) or name != "train_dataloader":
                    require_finite(loader)
            name = "optim_wrapper"
            build_optim_wrapper(model, cfg.optim_wrapper)
    except Exception as error:  # the registries raise many types, and some versions rewrap ours
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise cause or InputError(
            f"{config}: {name} cannot be built: {error}. Correct it."
        ) from None
    if uses_solver(cfg):
        budget(model, SolverSettings(**{k: v for k, v in cfg.train_cfg.items() if k != "type"}))
    elif not any(hook["type"] == "QDFusionHook" for hook in cfg.get("custom_hooks") or []):
        raise InputError(f"{config}: SGD fits no fusion. Add QDFusionHook to custom_hooks.")
    return model


def _check_data(cfg: Config, parts: Parts[Pair]) -> None:
    _, labels = describe(cfg.dataset)
    pixels = labels.check(
        {"training": parts.fit, "held-out": parts.held_out, "reported": parts.report}
    )["training"]
    unseen = [name for name, count in zip(labels.classes, pixels, strict=True) if not count]
    if len(labels.classes) - len(unseen) < 2:
        raise InputError(
            f"The training masks in {parts.fit[0].mask.parent} hold one class only, as "
            f"{labels.ignore_index} is ignored. If they are saved as 0 and 255, pass "
            "--cfg-options dataset.mask_values=[0,255]."
        )
    if unseen:
        log.warning(f"No training picture shows {', '.join(unseen)}.")
