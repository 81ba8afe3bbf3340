"""Says what in a config only mmsegmentation can do, and imports its plugin for that."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.pixels.decoders import HEADS, second_head_in
from qd4v_dense.pixels.task.config_files import SHIPPED, Config, read_plainly, value_at

if TYPE_CHECKING:
    from qd4v_dense.seg.bridge import Bridge

LOADERS = {"train_dataloader": "fit", "val_dataloader": "held_out", "test_dataloader": "report"}
# What only mmengine's runner reads.
RUNNER_KEYS = (
    *("custom_imports", "default_scope", "custom_hooks", "default_hooks", "visualizer"),
    *("val_cfg", "test_cfg", "val_evaluator", "test_evaluator", "data_preprocessor"),
    *("optim_wrapper", "param_scheduler", "auto_scale_lr", "model_wrapper_cfg", "compile"),
    *("log_processor", "log_level", "env_cfg"),
)
# The steps of a pipeline that is run without mmsegmentation, in order, with their settings.
STEPS = {
    "QDLoadImage": ("bands", "value_range"),
    "QDLimitSize": ("max_side", "learnt"),
    "QDLoadMask": (),
    "PackSegInputs": (),
}

_IN_ORDER = {"type": "DefaultSampler", "shuffle": False}
_LOADER_KEYS = ("dataset", "sampler", "batch_size", "num_workers")
_HEAD_KEYS = ("decode_head", "second_head")
_MODEL_KEYS = ("type", "backbone", *_HEAD_KEYS, "fusion", "test_cfg", "data_preprocessor")
_PADDING_FOR_SGD = ("size", "size_divisor", "pad_val", "seg_pad_val")


def plugin() -> Bridge:
    """If mmsegmentation is missing, the error says how to install it."""
    from qd4v_dense.seg.bridge import Bridge

    return Bridge()


def uses_solver(cfg: Mapping[str, Any]) -> bool:
    return value_at(cfg, "train_cfg.type") == "QDSolverLoop"


def needs_plugin(cfg: Config) -> bool:
    """Of a config to train, or of the sections that a model's file holds."""
    if "train_cfg" in cfg and not uses_solver(cfg):
        return True
    if any(key in cfg and cfg[key] != _as_shipped().get(key) for key in RUNNER_KEYS):
        return True
    return not (
        _is_plain_model(cfg["model"])
        and all(is_plain_loader(cfg[name]) for name in LOADERS if name in cfg)
        and _has_only(cfg.get("randomness"), "seed")
    )


def is_plain_loader(loader: Mapping[str, Any]) -> bool:
    return (
        _has_only(loader, *_LOADER_KEYS)
        and loader.get("sampler") == _IN_ORDER
        and _has_only(loader["dataset"], "type", "pipeline", "part", *SETTINGS)
        and is_plain_pipeline(loader["dataset"].get("pipeline") or ())
    )


def is_plain_pipeline(steps: Any) -> bool:
    kinds = [step["type"] for step in steps]
    if kinds not in (list(STEPS), [kind for kind in STEPS if kind != "QDLimitSize"]):
        return False
    return all(_has_only(step, "type", *STEPS[step["type"]]) for step in steps)


def _is_plain_model(model: Mapping[str, Any]) -> bool:
    return (
        _has_only(model, *_MODEL_KEYS)
        and _has_only(model.get("data_preprocessor"), *_PADDING_FOR_SGD)
        and _is_plain_head(model.get("decode_head"))
        and _is_plain_head(second_head_in(model))
    )


def _is_plain_head(head: object) -> bool:
    return (
        isinstance(head, Mapping)
        and head.get("type") in HEADS
        and not head.keys() & {"in_channels", "loss_decode"}
    )


def _has_only(section: Mapping[str, Any] | None, *keys: str) -> bool:
    return all(key in keys or value is None for key, value in (section or {}).items())


@cache
def _as_shipped() -> Config:
    cfg = read_plainly(SHIPPED / "_base_" / "frozen.py")
    assert cfg is not None
    return cfg
