"""QD4V's keys in a Detectron2 config. docs/detection.md explains each."""

from detectron2.config import CfgNode

from qd4v_core.data.decoding.bands import Bands, in_range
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
            "OUTPUTS": "all",
            "BRANCHES": "",  # the usual name of OUTPUTS, which it overrides
            "SPEC": "",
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
            "QUANTISE": False,
            "PRECISION": "float32",
            "TILES": {"SIDE": 0, "ZOOM": 1.0, "ABOVE": 0, "ZOOMS": (), "WHOLE_SCENES": False},
        }
    )


def bands_of(cfg: CfgNode) -> Bands | None:
    return in_range(cfg.QD4V.DATA.BANDS or None, cfg.QD4V.DATA.VALUE_RANGE)


def read_as_of(cfg: CfgNode) -> ReadAs:
    settings = cfg.QD4V.DATA
    return ReadAs(settings.EMPTY_IMAGES, settings.COORDINATES, settings.CROWDS)


def sources_of(cfg: CfgNode) -> list[str]:
    return list(filter(None, [cfg.QD4V.BACKBONE])) or list(cfg.QD4V.BACKBONES)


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
