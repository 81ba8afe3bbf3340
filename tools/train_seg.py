"""Fit a segmentation head on each of several backbones or branches, and fuse them."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.models.defaults import FAMILIES, PRESETS
from qd4v_core.progress import listening, log
from qd4v_tools.console import Parser, PathLike, find_config, read_options, require_launcher
from qd4v_tools.modules import import_modules
from qd4v_tools.tasks import given, options_of, train_task


@listening()
def train_seg(
    config: PathLike | None = None,
    *,
    work_dir: PathLike | None = None,
    data: PathLike | None = None,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    load_from: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    classes: PathLike | None = None,
    ignore_index: int | str | Sequence[int | str] | None = None,
    drawn_on: str | None = None,
    max_side: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    amp: bool = False,
    launcher: str = "none",
    overwrite: bool = False,
    resume: bool = False,
    bands: Sequence[int] | None = None,
    preset: str | None = None,
    imports: PathLike | Sequence[PathLike] | None = None,
    folds: int | None = None,
    groups: PathLike | None = None,
    whole_scenes: bool | None = None,
    unlabelled: PathLike | bool | None = None,
    invariant_to: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Write a segmenter and its report to `work_dir`, and give the contents of ``metrics.json``."""
    from qd4v_dense.pixels.task.building import default_config

    import_modules(imports)
    require_launcher(launcher, "train-seg")
    if backbone is not None and load_from is not None:
        log.warning("--load-from brings its own backbone, so --backbone is not used.")
    flags = given(
        data=data,
        images=images,
        masks=masks,
        ignore_index=ignore_index,
        classes=classes,
        drawn_on=drawn_on,
        bands=bands,
        folds=folds,
        groups=groups,
        backbone=backbone,
        preset=preset,
        whole_scenes=whole_scenes,
        unlabelled=unlabelled,
        invariant_to=invariant_to,
        load_from=load_from,
        seed=seed,
        max_side=max_side,
        amp=amp or None,
    )
    options = options_of("segmenter", flags, cfg_options)
    path = default_config(options) if config is None else find_config(config)
    if config is None and os.environ.get("RANK", "0") == "0":
        log.info(f"No config is named, so using configs/{path.name}.")
    run = Path("runs", path.stem) if work_dir is None else Path(work_dir)
    return train_task(
        "segmenter", path, options, run, device=device, overwrite=overwrite, resume=resume
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("train-seg", __doc__).training(
        "the folder of images and masks", False, several=True
    )
    parser.common("--images", "--masks")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help="how much time the members and heads get; with no config, it is `default`",
    )
    parser.add_argument(
        "--unlabelled", metavar="DIR", help="images with no labels, to learn from as well"
    )
    parser.add_argument(
        "--invariant-to",
        nargs="+",
        action="extend",
        choices=FAMILIES,
        help="changes to an image that must not change its mask; default: as the labels suggest",
    )
    parser.add_argument(
        "--load-from",
        metavar="RUN",
        help="a finished segmenter, for a fine-tuning config",
    )
    parser.add_argument(
        "--classes", metavar="FILE", help="the classes' names, and any mask values or colours"
    )
    parser.common("--ignore-index", "--drawn-on", "--import", "--folds", "--groups")
    parser.add_argument(
        "--max-side",
        type=int,
        metavar="PIXELS",
        help="the most that the usual training image's longer side is seen at; default: 1024",
    )
    parser.common("--whole-scenes")
    parser.add_argument("--amp", action="store_true", help="mixed precision")
    parser.common("--launcher")
    # torch.distributed.launch, which mmsegmentation's dist_train.sh uses, passes this.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    return parser.run(lambda local_rank=None, **flags: train_seg(**flags), argv, _parse)


def _parse(words: Sequence[str]) -> dict[str, Any]:
    """Values as mmengine's own scripts read them: numbers, booleans, lists and tuples."""
    from qd4v_dense.pixels.task.config_files import read_value

    return read_options(words, read_value)


if __name__ == "__main__":
    raise SystemExit(main())
