"""Generate scenes, pre-train an ensemble on them briefly, and fit a segmenter or a detector."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_pretrain.errors import InputError, require
from qd4v_pretrain.progress import log
from qd4v_tools.console import PathLike, add_device, run_command
from qd4v_tools.pretrain import pretrain
from qd4v_tools.train_det import train_det
from qd4v_tools.train_seg import train_seg

_SCENES = {"train": 80, "val": 20, "test": 30}
_SIZE = (256, 192)
_RECIPE = {"steps": 60, "batch_size": 8, "size": 96, "report_pictures": 16}
_SCHEDULE = {
    "SOLVER.MAX_ITER": 200,
    "INPUT.MIN_SIZE_TRAIN": (_SIZE[1],),
    "INPUT.MIN_SIZE_TEST": _SIZE[1],
}
_TASKS = ("segmentation", "detection")


def demo(
    *,
    task: str = "segmentation",
    work_dir: PathLike = "runs/demo",
    backbone: PathLike = "resnet18.a1_in1k",
    device: str = "auto",
) -> dict[str, Any]:
    """Give the last run's ``metrics.json``. An earlier demo in `work_dir` is replaced."""
    from qd4v_pretrain import runs
    from qd4v_pretrain.checkpoint import load_ensemble
    from qd4v_tools.scenes import write_scenes, write_voc_scenes

    require(task in _TASKS, "--task", task, " or ".join(_TASKS))
    folder, names = Path(work_dir), ("scenes", "boxes", "ensemble", "segmenter", "detector")
    scenes, boxes, ensemble, segmenter, detector = paths = [folder / name for name in names]
    marker = folder / ".qd4v-demo"
    if not marker.exists() and any(path.exists() for path in paths):
        raise InputError(f"{folder} holds something other than a demo. Choose another --work-dir.")
    load_ensemble(backbone)  # a wrong name or a missing framework fails before any work
    importlib.import_module("qd4v_dense.det" if task == "detection" else "qd4v_dense.seg")
    runs.make_folder(folder)
    marker.touch()

    log.info(f"1/3 Generating {sum(_SCENES.values())} scenes in {scenes}")
    write_scenes(scenes, _SCENES, _SIZE)
    log.info("\n2/3 Pre-training an ensemble, without labels")
    shared: dict[str, Any] = {"device": device, "overwrite": True}
    pretrain(data=scenes, backbone=backbone, work_dir=ensemble, cfg_options=_RECIPE, **shared)
    shared["backbone"] = ensemble / runs.ENSEMBLE
    if task == "segmentation":
        log.info("\n3/3 Fitting a segmenter")
        return train_seg(data=scenes, work_dir=segmenter, **shared)
    log.info("\n3/3 Training a detector")
    write_voc_scenes(boxes, _SCENES, _SIZE)
    return train_det(
        "boxes_qd.yaml", data=boxes, work_dir=detector, cfg_options=_SCHEDULE, **shared
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qd4v demo", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--task", choices=_TASKS, help="default: segmentation")
    parser.add_argument("--work-dir", metavar="DIR", help="default: runs/demo")
    parser.add_argument("--backbone", metavar="NAME|FILE", help="default: resnet18.a1_in1k")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: demo(**args))


if __name__ == "__main__":
    sys.exit(main())
