"""Reads and checks the config of ``qd4v train-det``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from qd4v_core.data.decoding.bands import require_bands, require_range
from qd4v_core.data.decoding.frames import DRAWN_ON
from qd4v_core.data.roles import HELD_OUT_LIMITS, SPLIT_BY, require_folds, require_splits
from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_core.models.defaults import PRESETS
from qd4v_core.settings import checked, flatten
from qd4v_dense.boxes.fitting import METHODS
from qd4v_dense.boxes.matching import RULES
from qd4v_dense.data.boxes.layouts import FORMATS
from qd4v_dense.data.boxes.read_as import DETECTOR_CHOICES
from qd4v_dense.det.config import add_qd4v_config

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
    "QD4V.DATA.HELD_OUT": HELD_OUT_LIMITS,
}


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_qd4v_config(cfg)
    return cfg


def read_config(path: Path, options: Mapping[str, Any]) -> CfgNode:
    """Values are read as Detectron2 reads them, and a whole number may stand for a real one."""
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Pass a YAML file, or leave it out.")
    try:
        written = flatten(CfgNode.load_yaml_with_base(str(path), allow_unsafe=False))
    except Exception as error:  # YAML's, and whatever a file that is no mapping leads to
        raise InputError(f"{path} cannot be read: {error}. Pass a Detectron2 YAML file.") from None
    cfg = default_config()
    set_keys(cfg, written, f"{path} has")
    set_keys(cfg, options, "The options have")
    return cfg


def keys_given(cfg: CfgNode, options: Mapping[str, Any], config: Path, shipped: Path) -> set[str]:
    """By the user: as options, or in `config` and its bases, apart from the `shipped` default.

    A config that does not inherit from that one also gives all the keys in which they differ.
    """

    class WithoutShipped(CfgNode):
        @classmethod
        def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> Any:
            if Path(filename).read_bytes() == shipped.read_bytes():
                return {}
            return super().load_yaml_with_base(filename, allow_unsafe)

    written = flatten(WithoutShipped.load_yaml_with_base(str(config)))
    usual = flatten(read_config(shipped, {}))
    return {*options, *written, *(key for key, x in flatten(cfg).items() if x != usual[key])}


def set_keys(cfg: CfgNode, values: Mapping[str, Any], where: str) -> None:
    known = flatten(default_config())
    for key, given in values.items():
        if key not in known:
            raise InputError(f"{where} the unknown key {key}.{did_you_mean(key.upper(), known)}")
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        node[name] = _as_type_of(known[key], given, key)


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
