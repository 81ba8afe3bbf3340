"""QD4V's keys in a Detectron2 config. docs/detection.md explains each."""

from detectron2.config import CfgNode

from qd4v_pretrain.data.decoding.bands import Bands


def add_qd4v_config(cfg: CfgNode) -> None:
    cfg.QD4V = CfgNode(
        {
            "BACKBONE": "",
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
                "SPLITS": ("train", "val", "test"),
                "HELD_OUT": 0.15,
                "CLASSES": (),
                "RULE": "auto",
                "LAYOUT": "auto",
                "DRAWN_ON": "auto",
                "BANDS": (),
            },
            "OPTIMISER": "sgd",
            "VERTICAL_FLIP": False,
            "KEEP_GB": 4.0,
        }
    )


def bands_of(cfg: CfgNode) -> Bands | None:
    return cfg.QD4V.DATA.BANDS or None
