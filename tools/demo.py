"""Generate small scenes, pre-train an ensemble on them briefly, and fit a fused segmenter."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_tools.console import PathLike, add_device, run_command
from qd4v_tools.pretrain import pretrain
from qd4v_tools.train_seg import train_seg

_SCENES = {"train": 80, "val": 20, "test": 30}
_RECIPE = {"steps": 60, "batch_size": 8, "size": 96}


def demo(
    *,
    work_dir: PathLike = "runs/demo",
    backbone: PathLike = "resnet18.a1_in1k",
    device: str = "auto",
) -> dict[str, Any]:
    """Give the segmenter's ``metrics.json``. An earlier demo in `work_dir` is replaced."""
    from qd4v_pretrain import runs
    from qd4v_pretrain.checkpoint import load_ensemble
    from qd4v_tools.scenes import write_scenes

    folder = Path(work_dir)
    scenes, ensemble, segmenter = (folder / name for name in ("scenes", "ensemble", "segmenter"))
    marker = folder / ".qd4v-demo"
    if not marker.exists() and any(path.exists() for path in (scenes, ensemble, segmenter)):
        raise InputError(f"{folder} holds something other than a demo. Choose another --work-dir.")
    load_ensemble(backbone)  # a wrong name fails before anything is written
    runs.make_folder(folder)
    marker.touch()

    log.info(f"1/3 Generating {sum(_SCENES.values())} scenes in {scenes}")
    write_scenes(scenes, _SCENES, (256, 192))
    log.info("\n2/3 Pre-training an ensemble, without labels")
    shared: dict[str, Any] = {"data": scenes, "device": device, "overwrite": True}
    pretrain(backbone=backbone, work_dir=ensemble, cfg_options=_RECIPE, **shared)
    log.info("\n3/3 Fitting a segmenter")
    return train_seg(backbone=ensemble / runs.ENSEMBLE, work_dir=segmenter, **shared)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="qd4v demo", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--work-dir", metavar="DIR", help="default: runs/demo")
    parser.add_argument("--backbone", metavar="NAME|FILE", help="default: resnet18.a1_in1k")
    add_device(parser)
    args = vars(parser.parse_args(argv))
    return run_command(lambda: demo(**args))


if __name__ == "__main__":
    sys.exit(main())
