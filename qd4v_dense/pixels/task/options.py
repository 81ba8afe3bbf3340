"""Refuses the misspelt keys of a segmentation config, which mmengine would take in silence."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner
from mmseg import registry

from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_core.settings import keys_of
from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.fusion import Fusion
from qd4v_dense.seg.backbone import QDBackbone
from qd4v_dense.seg.head import QDDetailHead, QDHead
from qd4v_dense.seg.segmentor import QDSegmentor

_OTHER_KEYS = (
    *("custom_imports", "find_unused_parameters", "share_batch", "tta_pipeline"),
    *("preset", "whole_scenes"),
)
_REGISTRIES = (
    *("MODELS", "TRANSFORMS", "DATASETS", "DATA_SAMPLERS", "METRICS", "TASK_UTILS", "HOOKS"),
    *("LOOPS", "OPTIMIZERS", "OPTIM_WRAPPERS", "PARAM_SCHEDULERS", "VISUALIZERS", "VISBACKENDS"),
)


def check_keys(path: Path, cfg: Config) -> None:
    for section, known in _own_sections(cfg).items():
        found = value_at(cfg, section) or {}
        require(isinstance(found, Mapping), section, found, "a dict of settings")
        for key in (key for key in found if key not in known):
            raise InputError(f"{path}: unknown setting {section}.{key}.{did_you_mean(key, known)}")


def uses_solver(cfg: Config) -> bool:
    return (value_at(cfg, "train_cfg") or {}).get("type") == "QDSolverLoop"


def _own_sections(cfg: Config) -> dict[str, list[str]]:
    sections = {
        "dataset": SETTINGS,
        "model": _arguments(QDSegmentor),
        "model.backbone": _arguments(QDBackbone),
        "model.fusion": keys_of(Fusion),
    }
    for head in (QDHead, QDDetailHead):
        if value_at(cfg, "model.decode_head.type") == head.__name__:
            sections["model.decode_head"] = _arguments(head)
    if uses_solver(cfg):
        sections["train_cfg"] = ["type", *keys_of(SolverSettings)]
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


def check_option(written: Config, cfg: Config, key: str) -> None:
    """`written` is `cfg` before any option."""
    parts = key.split(".")
    for depth, part in enumerate(parts):
        section = ".".join(parts[:depth])
        found, now = (value_at(x, section) if depth else x for x in (written, cfg))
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


def value_at(cfg: Config, dotted: str) -> Any:
    found: Any = cfg
    for part in dotted.split("."):
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(part) if isinstance(found, Mapping | Config) else None
    return found
