"""Reads a segmentation config, checks it, and fills in what the command line and data decide."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner
from mmseg import registry

from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Layout
from qd4v_dense.probe.fitting import SolverSettings
from qd4v_dense.probe.fusion import Fusion
from qd4v_dense.seg.backbone import QDBackbone
from qd4v_dense.seg.head import QDHead
from qd4v_dense.seg.segmentor import QDSegmentor
from qd4v_dense.seg.vetting import OWN_TYPES
from qd4v_pretrain.core.errors import InputError, did_you_mean, require
from qd4v_pretrain.data.decoding.bands import Bands

LOADERS = {"train_dataloader": "fit", "val_dataloader": "held_out", "test_dataloader": "report"}
_OTHER_KEYS = ("custom_imports", "find_unused_parameters", "share_batch", "tta_pipeline")
_OWN_TYPES = {**OWN_TYPES, **{f"{name}.dataset": "QDSegDataset" for name in LOADERS}}
_REGISTRIES = (
    *("MODELS", "TRANSFORMS", "DATASETS", "DATA_SAMPLERS", "METRICS", "TASK_UTILS", "HOOKS"),
    *("LOOPS", "OPTIMIZERS", "OPTIM_WRAPPERS", "PARAM_SCHEDULERS", "VISUALIZERS", "VISBACKENDS"),
)


def read_config(path: Path, options: Mapping[str, Any]) -> Config:
    """The file, with `options` (dotted keys, as for ``--cfg-options``) merged in and checked."""
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Check the path, or leave it out.")
    try:
        cfg = Config.fromfile(str(path))
    except Exception as error:  # a config is a program, and may raise anything
        raise InputError(f"The config {path} cannot be read: {error!r}. Correct it.") from None
    for section, kind in _OWN_TYPES.items():
        if (_at(cfg, section) or {}).get("type") != kind:
            raise InputError(
                f"{path}: {section}.type must be '{kind}'. Start from configs/folder_qd.py."
            )
    written = copy.deepcopy(cfg)
    for key, value in options.items():
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"The option {key}={value!r} does not fit {path}: {error}") from None
    for key in options:  # only now, since a later option may change a section's type
        _check_option(written, cfg, key)
    require(not cfg.get("resume"), "resume", cfg.get("resume"), "left out: pass --resume")
    start = cfg.get("load_from")
    require(start is None or isinstance(start, str), "load_from", start, "a finished run's path")
    if cfg.model.backbone.get("source") is not None:
        cfg.model.backbone.pop("spec", None)  # that of a run's resolved config may be another's
    for section, known in _own_sections(cfg).items():
        found = _at(cfg, section) or {}
        require(isinstance(found, Mapping), section, found, "a dict of settings")
        for key in found:
            if key not in known:
                raise InputError(
                    f"{path}: unknown setting {section}.{key}.{did_you_mean(key, known)}"
                )
    return cfg


def limit_size(cfg: Config, max_side: int) -> None:
    """For ``--max-side``."""
    require(max_side >= 32, "--max-side", max_side, "32 or more")
    pipelines = [*(cfg[name].dataset.pipeline for name in LOADERS), cfg.get("tta_pipeline") or []]
    steps = [step for pipeline in pipelines for step in pipeline if step["type"] == "QDLimitSize"]
    if not steps:
        raise InputError("This config's pipelines have no QDLimitSize. Leave out --max-side.")
    for step in steps:
        step["max_side"] = max_side


def bind_data(cfg: Config, layout: Layout, labels: Labels) -> None:
    """Complete the ``dataset`` section, and hand it to the three data loaders and the heads."""
    cfg.dataset = {**asdict(layout), **asdict(labels)}
    for name, part in LOADERS.items():
        for key in cfg[name].dataset.keys() & SETTINGS:
            if cfg[name].dataset.get("part") is None:  # else this is a run's resolved config
                raise InputError(f"{name}.dataset.{key} belongs in the section `dataset`. Move it.")
        cfg[name].dataset = {**cfg[name].dataset, **cfg.dataset, "part": part}
    for head in heads_of(cfg):
        head.num_classes = len(labels.classes)
    use_bands(cfg, layout.bands)


def use_bands(cfg: Config, bands: Bands | None) -> None:
    """In every pipeline, so that mmsegmentation's own tools read a run's images as it does."""
    if bands is None:
        return
    cfg.dataset.bands = list(bands)
    pipelines = [_at(cfg, f"{name}.dataset.pipeline") for name in LOADERS]
    for pipeline in filter(None, [*pipelines, cfg.get("test_pipeline"), cfg.get("tta_pipeline")]):
        loading = [step for step in pipeline if step["type"] == "QDLoadPicture"]
        if not loading and any(pipeline is own for own in pipelines):
            raise InputError("Only QDLoadPicture takes bands. Begin each pipeline with it.")
        for step in loading:
            step["bands"] = list(bands)


def heads_of(cfg: Config) -> list[Any]:
    sections = (cfg.model.decode_head, cfg.model.get("auxiliary_head") or [])
    return [head for own in sections for head in (own if isinstance(own, list) else [own])]


def uses_solver(cfg: Config) -> bool:
    return (_at(cfg, "train_cfg") or {}).get("type") == "QDSolverLoop"


def _own_sections(cfg: Config) -> dict[str, list[str]]:
    sections = {
        "dataset": SETTINGS,
        "model": _arguments(QDSegmentor),
        "model.backbone": _arguments(QDBackbone),
        "model.fusion": [entry.name for entry in fields(Fusion)],
    }
    if _at(cfg, "model.decode_head.type") == "QDHead":
        sections["model.decode_head"] = _arguments(QDHead)
    if uses_solver(cfg):
        sections["train_cfg"] = ["type", *(entry.name for entry in fields(SolverSettings))]
    return sections


def _arguments(built: Any) -> list[str]:
    """What a section of this type may set. ``**kwargs`` are taken to go to the base classes."""
    names = ["type"]
    owners = [x for x in getattr(built, "__mro__", ())[:-1] if "__init__" in vars(x)]
    for function in [owner.__init__ for owner in owners] or [built]:
        parameters = inspect.signature(function).parameters.values()
        names += [x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        if all(x.kind != x.VAR_KEYWORD for x in parameters):
            break
    return [name for name in names if name != "self"]


def _registered_arguments(kind: Any) -> list[str]:
    """Several registries may have a type of one name."""
    built = [kind]
    if isinstance(kind, str):
        built = [getattr(registry, name).get(kind) for name in _REGISTRIES]
    return [name for each in built if callable(each) for name in _arguments(each)]


def _check_option(written: Config, cfg: Config, key: str) -> None:
    """mmengine would add a misspelt key in silence. `written` is `cfg` before any option."""
    parts = key.split(".")
    for depth, part in enumerate(parts):
        section = ".".join(parts[:depth])
        found, now = (_at(x, section) if depth else x for x in (written, cfg))
        known = list(found) if isinstance(found, Mapping | Config) else []
        if not isinstance(now, Mapping | Config) or part in (*known, "_delete_"):
            continue
        closed: Iterable[str] | None = _own_sections(cfg).get(section)
        if not depth:
            closed = [*inspect.signature(Runner.__init__).parameters, *_OTHER_KEYS]
        if closed is None:
            # A builder may take keys that the class does not, so only a near miss is surely wrong.
            known += _registered_arguments(now.get("type"))
            wrong = part not in known and bool(difflib.get_close_matches(part, known, cutoff=0.8))
        else:
            wrong = part not in closed
        if wrong:
            hint = did_you_mean(part, [*known, *(closed or [])])
            raise InputError(f"The option {key} names an unknown setting, '{part}'.{hint}")


def _at(cfg: Config, dotted: str) -> Any:
    found: Any = cfg
    for part in dotted.split("."):
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(part) if isinstance(found, Mapping | Config) else None
    return found
