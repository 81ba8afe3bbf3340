"""The one place where a detector's config is made. It leaves here frozen.

Whatever chooses settings gives them as values by their dotted keys, and `variant` makes the copy.
"""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.engine import DefaultTrainer

from qd4v_core.data import groups
from qd4v_core.data.decoding.bands import require_bands, require_range
from qd4v_core.data.decoding.frames import DRAWN_ON
from qd4v_core.data.roles import HELD_OUT_LIMITS, require_folds, require_splits
from qd4v_core.data.split_records import SPLIT_BY
from qd4v_core.errors import InputError, require, some
from qd4v_core.models.defaults import PRESETS
from qd4v_core.progress import log
from qd4v_core.settings import checked, flatten
from qd4v_core.storage.upgrades import upgraded_config
from qd4v_dense.boxes.fitting import METHODS
from qd4v_dense.boxes.matching import RULES
from qd4v_dense.data.boxes.layouts import FORMATS
from qd4v_dense.data.boxes.read_as import DETECTOR_CHOICES
from qd4v_dense.det.config import add_qd4v_config, require_known, sources_of

Values = dict[str, Any]  # by their dotted keys
DEFAULT_CONFIG = Path(str(files("qd4v_configs") / "folder_det.yaml"))
_PLAIN_CONFIG = DEFAULT_CONFIG.with_name("boxes_qd.yaml")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "MODEL.META_ARCHITECTURE": ("QDRCNN",),
    "MODEL.LOAD_PROPOSALS": (False,),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.CROP.TYPE": ("relative_range", "relative", "absolute", "absolute_range"),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler",),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "TEST.AUG.ENABLED": (False,),
    "TEST.PRECISE_BN.ENABLED": (False,),
    "QD4V.PRESET": ("", *PRESETS),
    "QD4V.PRECISION": ("float32", "bfloat16", "auto"),
    "QD4V.OPTIMISER": ("sgd", "adamw", "muon"),
    "QD4V.FUSION.METHOD": METHODS,
    "QD4V.DATA.RULE": ("auto", *RULES),
    "QD4V.DATA.LAYOUT": ("auto", *FORMATS),
    **DETECTOR_CHOICES,
    "QD4V.DATA.DRAWN_ON": DRAWN_ON,
    "QD4V.DATA.SPLIT_BY": SPLIT_BY,
}
_POSITIVE = (
    *("SOLVER.MAX_ITER", "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR", "SOLVER.CHECKPOINT_PERIOD"),
    *("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST", "INPUT.MAX_SIZE_TRAIN"),
    *("TEST.DETECTIONS_PER_IMAGE", "QD4V.TILES.ZOOM"),
)
_NOT_NEGATIVE = (
    *("QD4V.KEEP_GB", "QD4V.FUSION.SHRINKAGE", "SOLVER.WARMUP_ITERS", "DATALOADER.NUM_WORKERS"),
    *("QD4V.VIEWS", "QD4V.SHAPES_PER_IMAGE", "QD4V.TILES.SIDE", "QD4V.TILES.ABOVE"),
)
_NAMES = ("QD4V.BACKBONES", "QD4V.DATA.CLASSES", "QD4V.DATA.KEYPOINTS")
_LIMITS: dict[str, Any] = {
    **{key: {"gt": 0} for key in _POSITIVE},
    **{key: {"ge": 0} for key in _NOT_NEGATIVE},
    "QD4V.FUSION.IOU_THRESH": {"gt": 0, "lt": 1},
    "QD4V.DROPOUT": {"ge": 0, "lt": 1},
    "QD4V.REFIT": {"ge": 0, "lt": 1},
    "QD4V.REFINER.SCALE": {"ge": 0.1, "le": 8},
    "QD4V.DATA.HELD_OUT": HELD_OUT_LIMITS,
}


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_qd4v_config(cfg)
    cfg.freeze()
    return cfg


def variant(cfg: CfgNode, values: Mapping[str, Any], where: str = "The options have") -> CfgNode:
    """A frozen copy with these `values`. They are read as Detectron2 reads them, and a whole number
    may stand for a real one.
    """
    known = flatten(default_config())
    require_known(values, known, where)
    copy = cfg.clone()
    for key, given in values.items():
        *parents, name = key.split(".")
        node = copy
        for parent in parents:
            node = node[parent]
        node[name] = _as_type_of(known[key], given, key)
    copy.freeze()
    return copy


def read_config(path: Path, options: Mapping[str, Any]) -> CfgNode:
    """With the `options`, in which ``QD4V.BACKBONES`` may be one source, as a text."""
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Pass a YAML file, or leave it out.")
    try:
        written = flatten(CfgNode.load_yaml_with_base(str(path), allow_unsafe=False))
    except Exception as error:  # YAML's, and whatever a file that is no mapping leads to
        raise InputError(f"{path} cannot be read: {error}. Pass a Detectron2 YAML file.") from None
    if written.get("QD4V.SPEC"):  # it is a run's own, or inherits from one
        written = upgraded_config(written)
    cfg = variant(default_config(), written, f"{path} has")
    values = dict(options)
    named = values.get("QD4V.BACKBONES")
    if isinstance(named, str) and not named.startswith(("[", "(")):
        values.update({"QD4V.BACKBONE": named, "QD4V.BACKBONES": ()})
    elif named:
        values["QD4V.BACKBONE"] = ""
    return variant(cfg, values)


def configure(
    path: Path, options: Mapping[str, Any], device: torch.device, processes: int
) -> CfgNode:
    """All that can be settled and checked before the data is read."""
    cfg = read_config(path, options)
    check_config(cfg)
    cfg = DefaultTrainer.auto_scale_workers(cfg, processes)
    batch = cfg.SOLVER.IMS_PER_BATCH
    expected = f"a multiple of the {processes} processes"
    require(batch % processes == 0, "SOLVER.IMS_PER_BATCH", batch, expected)
    if cfg.SOLVER.AMP.ENABLED and device.type != "cuda":
        raise InputError("Detectron2's mixed precision needs a GPU. Leave out --amp.")
    require(-1 <= cfg.SEED < 2**32, "SEED", cfg.SEED, "from 0 to 2^32 - 1")
    values: Values = {"SEED": max(0, cfg.SEED), "MODEL.DEVICE": device}
    values["QD4V.DATA.GROUPS"] = groups.as_stored(cfg.QD4V.DATA.GROUPS) or ""
    if sources_of(cfg) or not cfg.MODEL.WEIGHTS:  # a pruned run's config only describes its own
        values["QD4V.SPEC"] = ""
    if options.get("QD4V.REFINER.SOURCE") is not None or not cfg.MODEL.WEIGHTS:
        values["QD4V.REFINER.SPEC"] = ""
    sizes_given = any("_SIZE_T" in key for key in {*options, *_written(path, _PLAIN_CONFIG)})
    if sizes_given or cfg.QD4V.PRESET:
        values["QD4V.FIT_SIZE"] = False
    root = cfg.QD4V.DATA.ROOT
    if root and (named := [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]):
        log.warning(f"The data is {root}, so DATASETS ({some(list(map(str, named)))}) is not used.")
        values.update({"DATASETS.TRAIN": (), "DATASETS.TEST": ()})
    return variant(cfg, values)


def keys_given(config: Path, options: Mapping[str, Any]) -> frozenset[str]:
    """By the user: as options, or in `config` and its bases, apart from the shipped default.

    A config that does not inherit from that one also gives all the keys in which they differ.
    """
    usual = flatten(read_config(DEFAULT_CONFIG, {}))
    own = flatten(read_config(config, options))
    differing = [key for key, value in own.items() if value != usual[key]]
    return frozenset([*options, *_written(config, DEFAULT_CONFIG), *differing])


def _written(config: Path, shipped: Path) -> Values:
    """In `config` and its bases, but not in the `shipped` one."""

    class WithoutShipped(CfgNode):
        @classmethod
        def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> Any:
            if Path(filename).read_bytes() == shipped.read_bytes():
                return {}
            return super().load_yaml_with_base(filename, allow_unsafe)

    return flatten(WithoutShipped.load_yaml_with_base(str(config)))


def check_config(cfg: CfgNode) -> None:
    flat = flatten(cfg)

    def check(key: str, condition: bool, expected: str) -> None:
        require(condition, key, flat[key], expected)

    for key, choices in _CHOICES.items():
        checked(key, flat[key], str, " for train-det", choices=choices)
    for key, limits in _LIMITS.items():
        checked(key, flat[key], float, **limits)
    sizes, ranged = cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range"
    whole = bool(sizes) and all(type(size) is int and size > 0 for size in sizes)
    check("INPUT.MIN_SIZE_TRAIN", whole, "whole numbers above zero")
    rising = whole and len(sizes) == 2 and sizes[0] <= sizes[1]
    check("INPUT.MIN_SIZE_TRAIN", rising or not ranged, "the two ends of a range")
    for key in _NAMES:
        texts = all(isinstance(name, str) for name in flat[key])
        check(key, texts and len(set(flat[key])) == len(flat[key]), "names, each once")
    require_bands("QD4V.DATA.BANDS", cfg.QD4V.DATA.BANDS or None)
    require_range("QD4V.DATA.VALUE_RANGE", cfg.QD4V.DATA.VALUE_RANGE or None)
    require_splits("QD4V.DATA.SPLITS", cfg.QD4V.DATA.SPLITS)
    require_folds("--folds", cfg.QD4V.DATA.FOLDS)
    if not cfg.QD4V.DATA.ROOT:
        if not cfg.DATASETS.TRAIN:
            raise InputError("No data is named. Pass --data, or set DATASETS.TRAIN.")
        for key in ("DATASETS.TRAIN", "DATASETS.TEST"):
            check(key, all(isinstance(name, str) for name in flat[key]), "names of data sets")


def _as_type_of(default: Any, given: Any, key: str) -> Any:
    if isinstance(default, str):
        return str(given)
    value = CfgNode._decode_cfg_value(given)
    if isinstance(value, str) and isinstance(default, tuple | list) and value[:1] in ("[", "("):
        value = [word.strip() for word in value[1:-1].split(",") if word.strip()]  # bare words
    if isinstance(default, bool) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if key.startswith("DATASETS.T") and isinstance(value, str):
        return (value,)  # as ("name") is, for want of a comma
    if (type(default), type(value)) in ((float, int), (tuple, list), (list, tuple)):
        return type(default)(value)
    require(default is None or type(value) is type(default), key, value, f"written like {default}")
    return value
