"""Train a Faster R-CNN on each of several backbones or branches, and fuse what they find."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError
from qd4v_core.models.defaults import PRESETS
from qd4v_core.progress import listening, log
from qd4v_tools.console import (
    Parser,
    PathLike,
    as_sources,
    find_config,
    named_bands,
    run_command,
    shipped_configs,
    split_options,
)
from qd4v_tools.evaluate import evaluate
from qd4v_tools.modules import import_modules

DEFAULT_CONFIG = "folder_det.yaml"
PLAIN_CONFIG = "boxes_qd.yaml"


@listening()
def train_det(
    config: PathLike | None = None,
    *,
    work_dir: PathLike,
    data: PathLike | None = None,
    images: PathLike | None = None,
    backbone: PathLike | Sequence[PathLike] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    drawn_on: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    amp: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    bands: Sequence[int] | None = None,
    preset: str | None = None,
    imports: PathLike | Sequence[PathLike] | None = None,
    folds: int | None = None,
    groups: PathLike | None = None,
    whole_scenes: bool | None = None,
) -> dict[str, Any]:
    """Write a detector and its report to `work_dir`, and give the contents of ``metrics.json``."""
    from qd4v_core import runs
    from qd4v_core.devices import choose_device
    from qd4v_core.parallel.delegating import lead
    from qd4v_core.parallel.processes import Processes
    from qd4v_dense.det.task.launching import Launch
    from qd4v_dense.det.task.training import train_detector

    run, options = Path(work_dir), dict(cfg_options or {})
    chosen = choose_device(options.get("MODEL.DEVICE", device) if device == "auto" else device)
    import_modules(imports)
    sources = as_sources(backbone)
    flags = {
        "QD4V.DATA.ROOT": data,
        "QD4V.DATA.IMAGES": images,
        "QD4V.DATA.DRAWN_ON": drawn_on,
        "QD4V.DATA.BANDS": named_bands(bands),
        "QD4V.DATA.FOLDS": folds,
        "QD4V.DATA.GROUPS": groups,
        "QD4V.BACKBONE": "" if isinstance(sources, list) else sources,
        "QD4V.BACKBONES": sources if isinstance(sources, list) else None,
        "QD4V.PRESET": preset,
        "QD4V.TILES.WHOLE_SCENES": whole_scenes,
        "SOLVER.AMP.ENABLED": amp or None,
        "SEED": seed,
    }
    options.update((key, value) for key, value in flags.items() if value is not None)
    begun = resume and runs.is_run_of(run, "train-det") and (run / "config.yaml").is_file()
    plain = config is None and not begun and _wants_plain_detectors(options)
    if config is None and begun:
        config = run / "config.yaml"
    elif config is None:
        config = PLAIN_CONFIG if plain else DEFAULT_CONFIG
        if os.environ.get("RANK", "0") == "0":
            log.info(f"No config is named, so using configs/{config}.")

    def train(processes: Processes) -> dict[str, Any]:
        return train_detector(
            find_config(config),
            options,
            run,
            Launch(num_gpus, num_machines, machine_rank, dist_url, processes.count),
            device=processes.device,
            overwrite=overwrite,
            resume=resume,
            choose_size=plain and not any("_SIZE_T" in key for key in options),
            defaults=shipped_configs() / DEFAULT_CONFIG,
        )

    return lead(str(chosen), train) or {}


def _wants_plain_detectors(options: Mapping[str, Any]) -> bool:
    """One convolutional source, for boxes alone, keeps the recipe that it has always had."""
    from qd4v_core.models.loading import load_extractor
    from qd4v_dense.det.levels import has_pyramid

    on = (str(options.get(f"MODEL.{key}_ON")).lower() == "true" for key in ("MASK", "KEYPOINT"))
    if not options.get("QD4V.BACKBONE") or options.get("QD4V.PRESET") or any(on):
        return False
    try:
        return has_pyramid(load_extractor(options["QD4V.BACKBONE"]).feature_info[0])
    except InputError:  # which is reported with any others
        return True


def main(argv: Sequence[str] | None = None) -> int:
    data = "the folder of images and boxes, as VOC, COCO, YOLO or a labelling tool has them"
    parser = Parser("train-det", __doc__).training(data, needs_work_dir=False, several=True)
    parser.add_argument("--preset", choices=PRESETS, help="how much time the members and heads get")
    parser.add_argument("--config-file", metavar="FILE", help="the config, as Detectron2 names it")
    parser.common("--images", "--drawn-on", "--import", "--folds", "--groups", "--whole-scenes")
    parser.add_argument("--eval-only", action="store_true", help="score RUN, as qd4v evaluate does")
    parser.add_argument("--amp", action="store_true", help="mixed precision, on a GPU")
    parser.add_argument(
        "--num-gpus", type=int, help="on each machine; on a CPU, how many processes"
    )
    parser.add_argument("--num-machines", type=int, help="default: 1")
    parser.add_argument("--machine-rank", type=int, help="this machine's number, from 0")
    parser.add_argument("--dist-url", help="where several machines meet: tcp://HOST:PORT")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="as --cfg-options")
    parser.set_defaults(config=None, config_file=None, opts=[], device="auto")
    args = parser.parse_intermixed_args(argv)
    return run_command(lambda: _run(args), parser.command)


def _run(args: argparse.Namespace) -> None:
    flags = vars(args)
    words = [word for word in (flags.pop("config"), *flags.pop("opts")) if word is not None]
    config = flags.pop("config_file")
    if config is None and words and not (words[0].isupper() and "/" not in words[0]):
        config = words.pop(0)
    if len(words) % 2:
        raise InputError(f"The options {' '.join(words)} are not pairs of KEY VALUE.")
    options = split_options(flags.pop("cfg_options"))
    options.update(zip(words[::2], words[1::2], strict=True))
    named = options.pop("OUTPUT_DIR", None)
    run = flags.pop("work_dir", None) or named

    if flags.pop("eval_only", False):
        weights = options.pop("MODEL.WEIGHTS", None)
        device = options.pop("MODEL.DEVICE", flags["device"])
        if weights is not None and Path(weights).name not in (
            "model_final.pth",
            "model.safetensors",
        ):
            raise InputError(f"--eval-only scores finished runs, and {weights} is not one's model.")
        if options:
            raise InputError(f"--eval-only scores a run as it is. Leave out {', '.join(options)}.")
        of_training = ("backbone", "preset", "folds", "groups", "whole_scenes")
        if unused := [f"--{x.replace('_', '-')}" for x in of_training if x in flags]:
            log.warning(f"--eval-only scores a run as it is, without {', '.join(unused)}.")
        run = run if weights is None else Path(weights).parent
        reading: dict[str, Any] = {
            key: flags.get(key) for key in ("data", "images", "drawn_on", "bands", "imports")
        }
        evaluate(_require_run(run), device=device, **reading)
    else:
        train_det(config, work_dir=_require_run(run), cfg_options=options, **flags)


def _require_run(run: PathLike | None) -> PathLike:
    if run is None:
        raise InputError("No run is named. Pass --work-dir, or OUTPUT_DIR and its value.")
    return run


if __name__ == "__main__":
    raise SystemExit(main())
