"""QD4V's keys in a Detectron2 config. docs/detection.md explains each."""

from collections.abc import Collection, Iterable

from detectron2.config import CfgNode

from qd4v_core.data.decoding.bands import Bands, in_range
from qd4v_core.errors import InputError, did_you_mean
from qd4v_core.settings import flatten
from qd4v_core.storage.upgrades import upgraded_detector_config
from qd4v_dense.boxes.tiles import Tiling
from qd4v_dense.data.boxes.read_as import ReadAs


def add_qd4v_config(cfg: CfgNode) -> None:
    cfg.QD4V = CfgNode(
        {
            "BACKBONE": "",
            "BACKBONES": (),  # several, in place of BACKBONE
            "DETAIL": "",
            "CONTEXT": False,
            "NECK": "auto",
            "PRESET": "",
            "FIT_SIZE": False,
            "BRANCHES": "all",
            "SPEC": "",
            "REFINER": {"SOURCE": "", "SCALE": 1.0, "MASKS": False, "SPEC": ""},
            "FUSION": {
                "METHOD": "simplex",
                "SHRINKAGE": 0.1,
                "BASELINE": True,
                "CALIBRATE": True,
                "IOU_THRESH": 0.55,
            },
            "DATA": {
                "ROOT": "",
                "IMAGES": "",
                "SPLITS": ("train", "val", "test"),
                "HELD_OUT": 0.15,
                "SPLIT_BY": "content",
                "GROUPS": "",
                "FOLDS": 0,
                "CLASSES": (),
                "RULE": "auto",
                "LAYOUT": "auto",
                "EMPTY_IMAGES": "auto",
                "COORDINATES": "auto",
                "CROWDS": "auto",
                "DRAWN_ON": "auto",
                "BANDS": (),
                "VALUE_RANGE": (),
                "KEYPOINTS": (),
                "KEYPOINT_PAIRS": (),
            },
            "OPTIMISER": "sgd",
            "VERTICAL_FLIP": False,
            "ROTATE": False,
            "VIEWS": 0,
            "SHAPES_PER_IMAGE": 0,
            "KEEP_GB": 4.0,
            "DROPOUT": 0.0,
            "REFIT": 0.0,
            "QUANTISE": False,
            "INT8": False,
            "PRECISION": "float32",
            "TILES": {"SIDE": 0, "ZOOM": 1.0, "ABOVE": 0, "ZOOMS": (), "WHOLE_SCENES": False},
        },
        new_allowed=True,  # so that any run's config.yaml can be merged. `branches_of` checks them
    )


def branches_of(cfg: CfgNode) -> str:
    """Refuses a key under ``QD4V`` that is unknown, which Detectron2's own tools let through."""
    given = flatten({"QD4V": cfg.QD4V})
    if cfg.QD4V.SPEC or cfg.MODEL.WEIGHTS:  # a config that was stored with a trained model
        given = upgraded_detector_config(given)
    defaults = CfgNode()
    add_qd4v_config(defaults)
    require_known(given, flatten(defaults), "The config has")
    return given["QD4V.BRANCHES"]


def require_known(keys: Iterable[str], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"{where} the unknown key {key}.{did_you_mean(key.upper(), known)}")


def bands_of(cfg: CfgNode) -> Bands | None:
    return in_range(cfg.QD4V.DATA.BANDS or None, cfg.QD4V.DATA.VALUE_RANGE)


def read_as_of(cfg: CfgNode) -> ReadAs:
    settings = cfg.QD4V.DATA
    return ReadAs(settings.EMPTY_IMAGES, settings.COORDINATES, settings.CROWDS)


def sources_of(cfg: CfgNode) -> list[str]:
    return [cfg.QD4V.BACKBONE] if cfg.QD4V.BACKBONE else list(cfg.QD4V.BACKBONES)


def tiling_of(cfg: CfgNode) -> Tiling:
    tiles = cfg.QD4V.TILES
    if tiles.WHOLE_SCENES or not tiles.SIDE:
        return Tiling()
    return Tiling(tiles.SIDE, tiles.ZOOM, tiles.ABOVE, tiles.ZOOMS)


def mirror_of(cfg: CfgNode) -> list[int]:
    """For each keypoint, the one that takes its place in a mirror."""
    names, pairs = list(cfg.QD4V.DATA.KEYPOINTS), cfg.QD4V.DATA.KEYPOINT_PAIRS
    partners = {a: b for pair in pairs for a, b in (pair, pair[::-1])}
    return [names.index(partners.get(name, name)) for name in names]
