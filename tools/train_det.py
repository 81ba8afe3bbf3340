"""Train a Faster R-CNN on each of several backbones or branches, and fuse what they find."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qd4v_core.errors import InputError
from qd4v_core.models.defaults import PRESETS
from qd4v_core.progress import listening, log
from qd4v_tools.console import Parser, PathLike, find_config, run_command, split_options
from qd4v_tools.evaluate import evaluate
from qd4v_tools.modules import import_modules
from qd4v_tools.tasks import given, options_of, task_named

if TYPE_CHECKING:
    from qd4v_core.parallel.processes import Processes

DEFAULT_CONFIG = "folder_det.yaml"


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
    from qd4v_core.errors import all_at_once
    from qd4v_core.parallel.launching import Launch, start_processes
    from qd4v_core.parallel.processes import join_processes
    from qd4v_core.pipeline.training import check_work_dir

    task: Any = task_named("detector")
    import_modules(imports)
    run = Path(work_dir)
    flags = given(
        data=data,
        images=images,
        drawn_on=drawn_on,
        bands=bands,
        folds=folds,
        groups=groups,
        backbone=backbone,
        preset=preset,
        whole_scenes=whole_scenes,
        amp=amp or None,
        seed=seed,
    )
    options = {**options_of("detector", flags, cfg_options), "OUTPUT_DIR": run.resolve()}
    if device == "auto":
        device = options.get("MODEL.DEVICE", device)
    launch = Launch(num_gpus, num_machines, machine_rank, dist_url)
    with join_processes(device) as processes:
        with processes.together():
            launch.check(processes)
            stored = run / "config.yaml"
            if config is None and resume and runs.is_run_of(run, task.command) and stored.is_file():
                config = stored
            elif config is None:
                config = DEFAULT_CONFIG
                log.info(f"No config is named, so using configs/{config}.")
            count = processes.count * launch.count
            settings = task.configure(find_config(config), options, processes.device, count)
            if count > 1 and processes.main:  # the data is read once, for all
                resumed = check_work_dir(task, settings, run, overwrite=overwrite, resume=resume)
                with all_at_once():
                    settings = replace(settings, data=task.open(settings, resumed))
        settings = processes.collect(settings)[0]
        work = partial(_train, settings, run, imports, overwrite=overwrite, resume=resume)
        if launch.count > 1:
            return start_processes(work, launch, processes.device)
        return work(processes)


def _train(
    settings: object,
    run: Path,
    imports: PathLike | Sequence[PathLike] | None,
    processes: Processes,
    **flags: bool,
) -> dict[str, Any]:
    """In every process, so a new one first imports the modules that register the user's heads."""
    from qd4v_core.pipeline.training import train

    import_modules(imports)
    return train(task_named("detector"), settings, run, processes, **flags)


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
