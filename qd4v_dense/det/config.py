"""QD4V's keys in a Detectron2 config. docs/detection.md explains each."""

from __future__ import annotations

from detectron2.config import CfgNode


def add_qd4v_config(cfg: CfgNode) -> None:
    cfg.QD4V = CfgNode(
        {
            "BACKBONE": "",
            "OUTPUTS": "all",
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
            },
            "OPTIMISER": "sgd",
            "VERTICAL_FLIP": False,
            "KEEP_GB": 4.0,
        }
    )
