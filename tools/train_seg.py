"""Fit a linear segmentation head on each output of a frozen ensemble, and fuse them."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_tools.console import PathLike, find_config, run_command, split_options, training_parser

DEFAULT_CONFIG = "folder_qd.py"


def train_seg(
    config: PathLike | None = None,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    backbone: PathLike | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    ignore_index: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    amp: bool = False,
    overwrite: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Write a segmenter and its report to `work_dir`, and give the contents of ``metrics.json``."""
    from qd4v_dense.seg.training import train_segmenter

    if config is None:
        log.info(f"No config is named, so using configs/{DEFAULT_CONFIG}.")
    flags = {
        "dataset.root": None if data is None else str(data),
        "dataset.ignore_index": ignore_index,
        "model.backbone.source": None if backbone is None else str(backbone),
        "model.backbone.amp": amp or None,
        "randomness.seed": seed,
    }
    options = {**(cfg_options or {}), **{k: v for k, v in flags.items() if v is not None}}
    path = find_config(config or DEFAULT_CONFIG)
    return train_segmenter(
        path, options, Path(work_dir), device=device, overwrite=overwrite, resume=resume
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = training_parser("train-seg", __doc__, "the folder of pictures and masks")
    parser.add_argument("--ignore-index", type=int, help="the mask value that means no label")
    parser.add_argument("--amp", action="store_true", help="force the backbone into bfloat16")
    parser.add_argument("--resume", action="store_true", help="go on from RUN's last checkpoint")
    args = vars(parser.parse_args(argv))
    return run_command(lambda: train_seg(**{**args, "cfg_options": _parse(args["cfg_options"])}))


def _parse(words: Sequence[str]) -> dict[str, Any]:
    """Values as mmengine's own scripts read them: numbers, booleans, lists and tuples."""
    import qd4v_dense.seg  # noqa: F401  (says what to install if mmengine is missing)

    # isort: split
    from mmengine.config import DictAction

    options = {}
    for key, text in split_options(words).items():
        try:
            options[key] = DictAction._parse_iterable(text)
        except (AssertionError, IndexError, RecursionError):
            raise InputError(
                f"The option {key}={text} cannot be read. Check its brackets."
            ) from None
    return options


if __name__ == "__main__":
    sys.exit(main())
