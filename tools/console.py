"""What the scripts share: common flags, and how a mistake ends a command."""

from __future__ import annotations

import argparse
import ctypes
import errno
import gc
import io
import logging
import os
import platform
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qd4v_core.errors import InputError, did_you_mean, require
from qd4v_core.progress import listening, log
from qd4v_core.shrinking import is_out_of_memory
from qd4v_core.stopping import stopping_at_once

PathLike = str | Path
LAUNCHERS = ("none", "pytorch")
_PATHS = {
    *("dataset.images", "dataset.masks", "QD4V.DATA.IMAGES", "images"),
    *(f"dataset.split_names.{split}" for split in ("train", "val", "test")),
}
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# What to do when a command runs out of memory.
_LESS_MEMORY = {
    "pretrain": "Raise the setting accumulate, which splits each batch into parts.",
    "train-seg": "Lower --max-side or train_cfg.memory_gb, or take --preset fast. A config that "
    "trains by SGD needs a lower train_dataloader.batch_size.",
    "train-det": "Lower QD4V.KEEP_GB, SOLVER.IMS_PER_BATCH or INPUT.MIN_SIZE_TRAIN, or take "
    "--preset fast.",
    "linear-eval": "Lower the setting batch_size or size, or set grid=1.",
    "few-shot": "Lower the setting size, or set grid=1.",
    "predict": "Pass a small --tile, such as 512.",
    "audit": "Take --preset fast.",
}


def _bands(text: str) -> object:
    numbers = re.fullmatch(r" *([0-9]{1,5}) *, *([0-9]{1,5}) *, *([0-9]{1,5}) *", text)
    if numbers is None:
        raise argparse.ArgumentTypeError(f"'{text}' is not three numbers, such as 4,3,2")
    return [int(number) for number in numbers.groups()]


def _ignored(text: str) -> object:
    values = [int(x) if re.fullmatch(r"-?[0-9]{1,9}", x) else x for x in text.split(",")]
    return values if len(values) > 1 else values[0]


# What each flag that several commands have means, and how it is read.
_COMMON: dict[str, tuple[str, dict[str, Any]]] = {
    "run": ("a run of train-seg, train-det or linear-eval", {"metavar": "RUN"}),
    "--data": ("the labelled images; default: where the run's data was", {"metavar": "DIR"}),
    "--images": (
        "which files are the images: a folder inside the data, or a quoted pattern such as "
        "'scans/*.jpg'; default: found",
        {"metavar": "PATTERN"},
    ),
    "--masks": (
        "which files are the masks, in the same way, such as '*_drawn.png'; default: found",
        {"metavar": "PATTERN"},
    ),
    "--backbone": ("a timm model's name, an ensemble, or a state dict", {"metavar": "NAME|FILE"}),
    "--work-dir": ("where results go", {"metavar": "RUN", "required": True}),
    "--overwrite": ("replace the run in --work-dir", {"action": "store_true"}),
    "--resume": ("go on with the run in --work-dir", {"action": "store_true"}),
    "--seed": ("of all random choices; default: the config's if any, or 0", {"type": int}),
    "--device": ("auto (default), cpu, cuda or cuda:N", {}),
    "--cfg-options": (
        "settings that override the config's",
        {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY=VALUE"},
    ),
    "--bands": (
        "the bands to take as red, green and blue, counted from 1; default: those that a "
        "given run was trained on, or else an image's own colours",
        {"type": _bands, "metavar": "R,G,B"},
    ),
    "--import": (
        "a Python file or module that registers the config's data sets; it may be repeated",
        {"dest": "imports", "action": "append", "metavar": "MODULE"},
    ),
    "--drawn-on": (
        "how images with an EXIF orientation were labelled, where sizes cannot tell",
        {"choices": ("upright", "stored")},
    ),
    "--whole-scenes": (
        "whether each image is a whole scene, to be resized to the training images' size, or has "
        "their scale, as a mosaic of them does; default: as the training images' sizes suggest",
        {"action": argparse.BooleanOptionalAction},
    ),
    "--launcher": ("pytorch shares the work between torchrun's processes", {"choices": LAUNCHERS}),
    "--folds": (
        "score every image out of fold, and then fit on all of them",
        {"type": int, "metavar": "K"},
    ),
    "--groups": (
        "images that stay on one side: a CSV file of images and groups, 'folder', or a regular "
        "expression that finds the group's name in an image's path; default: the data's groups.csv",
        {"metavar": "FILE|folder|REGEX"},
    ),
    "--ignore-index": (
        "the mask values that mean no label: numbers or '#rrggbb' with commas, none or others",
        {"type": _ignored, "metavar": "VALUE"},
    ),
}
_Options = Callable[[Sequence[str]], dict[str, Any]]


class Parser(argparse.ArgumentParser):
    """A script's flags. One that is left out is not passed, so its function's default holds."""

    def __init__(self, command: str, summary: str | None) -> None:
        super().__init__(f"qd4v {command}", description=summary, argument_default=argparse.SUPPRESS)
        self.command = command

    def common(self, *flags: str, **changes: Any) -> None:
        for flag in flags:
            meaning, reading = _COMMON[flag]
            self.add_argument(flag, **{"help": meaning, **reading, **changes})

    def training(self, data: str, needs_work_dir: bool = True, several: bool = False) -> Parser:
        self.add_argument("config", nargs="?", help="a config file; left out, the default")
        self.common("--data", help=data)
        meaning = _COMMON["--work-dir"][0]
        if self.command == "train-seg":
            meaning += "; default: runs/<the config's name>"
        self.common("--work-dir", required=needs_work_dir, help=meaning)
        more = "; @ gives it a scale. Repeat it for unlike members, or leave it out for the default"
        repeated = {"action": "append", "help": _COMMON["--backbone"][0] + more}
        self.common("--backbone", **(repeated if several else {}))
        self.common("--overwrite", "--resume", "--seed", "--cfg-options")
        self.common("--bands", "--device")
        return self

    def run(
        self, function: Any, argv: Sequence[str] | None, options: _Options | None = None
    ) -> int:
        """`options` reads the words of ``--cfg-options``."""
        known, unknown = self.parse_known_args(argv)
        if unknown:
            advice = did_you_mean(unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unrecognized arguments: {' '.join(unknown)}.{advice}")
        args = vars(known)

        def call() -> None:
            if "cfg_options" in args:
                args["cfg_options"] = (options or split_options)(args["cfg_options"])
            function(**args)

        return run_command(call, self.command)


def shipped_configs() -> Path:
    import qd4v_configs

    return Path(qd4v_configs.__file__).parent


def find_config(name: PathLike, folder: str = "") -> Path:
    """A path as given or, failing that, the shipped config of that name, perhaps in `folder`."""
    path = Path(name)
    inside = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    shipped = (shipped_configs() / inside, shipped_configs() / folder / inside)
    return path if path.exists() else next((found for found in shipped if found.is_file()), path)


def run_command(command: Callable[[], object], name: str = "") -> int:
    """Run with the log on the console. A user's mistake is one message and exit status 2."""
    _keep_freed_memory()
    gc.set_threshold(100_000)  # the default spends a second collecting while the frameworks import
    try:
        with _console(), listening(), stopping_at_once():
            command()
    except InputError as error:
        print(f"qd4v: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        if os.environ.get("RANK", "0") == "0":
            print("qd4v: stopped", file=sys.stderr)
        return 128 + getattr(stop, "number", signal.SIGINT)
    except (MemoryError, OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            message = _out_of_memory(error, name)
        elif isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            # This comes from the frameworks, which write their own scalars.
            message = (
                f"{error.filename or 'A file'} cannot be written: {error.strerror}. "
                "The last checkpoint is whole. Make room, and pass --resume."
            )
        else:
            raise
        print(f"qd4v: error: {message}", file=sys.stderr)
        return 2
    return 0


def _out_of_memory(error: Exception, command: str) -> str:
    remedy = _LESS_MEMORY.get(command, "Close other programs, or use smaller images.")
    if re.search("CUDA|CUBLAS|CUDNN", str(error)):
        return f"The GPU ran out of memory. {remedy} Or pass --device cpu."
    return f"The machine ran out of memory. {remedy}"


def require_launcher(launcher: str, command: str) -> None:
    require(launcher in LAUNCHERS, "--launcher", launcher, " or ".join(LAUNCHERS))
    if launcher == "pytorch" and "WORLD_SIZE" not in os.environ:
        raise InputError(
            "--launcher pytorch needs processes that torchrun started. Run `torchrun "
            f"--nproc-per-node N -m qd4v {command} ... --launcher pytorch`."
        )


@contextmanager
def _console() -> Iterator[None]:
    """Python's warnings are the frameworks' remarks on their own code, and go to the run's log."""

    def to_the_log(message: object, category: type, filename: str, line: int, *_: object) -> None:
        log.debug(f"{filename}:{line}: {category.__name__}: {message}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may be in any encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler(sys.stdout)
    before = (warnings.showwarning, logging.raiseExceptions)
    handler.setLevel(logging.INFO)
    log.addHandler(handler)
    warnings.showwarning = before[0] if sys.warnoptions else to_the_log  # type: ignore[assignment]
    logging.raiseExceptions = False  # on a full disk each line of a log would be a traceback
    try:
        yield
    finally:
        warnings.showwarning, logging.raiseExceptions = before
        log.removeHandler(handler)


def as_sources(backbone: PathLike | Sequence[PathLike] | None) -> str | list[str] | None:
    """In the form that a run stores. A list of one is that one."""
    if not isinstance(backbone, list | tuple):
        return None if backbone is None else str(backbone)
    return str(backbone[0]) if len(backbone) == 1 else [str(source) for source in backbone]


def as_text(path: PathLike | None) -> str | None:
    return None if path is None else str(path)


def named_bands(bands: Sequence[int] | None) -> list[int] | None:
    """A function's keyword, checked, and in the form that a run stores."""
    from qd4v_core.data.decoding.bands import require_bands

    require_bands("--bands", bands)
    return None if bands is None else list(bands)


def split_options(words: Sequence[str]) -> dict[str, str]:
    options = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise InputError(
                f"The option '{word}' is not KEY=VALUE. A config goes before --cfg-options."
            )
        options[key] = text
    return options


def read_options(words: Sequence[str], read: Callable[[str], Any]) -> dict[str, Any]:
    """Paths stay text, and the splits' names may be written as in a config or as in YAML. `read`
    takes any other value.
    """
    import yaml

    options: dict[str, Any] = {}
    for key, text in split_options(words).items():
        mapping = re.fullmatch(r"dict\((.*)\)|\{(.*[:=].*)\}", text)
        try:
            if key in _PATHS:
                options[key] = None if text in ("None", "null") else text
            elif mapping and key == "dataset.split_names":
                pairs = re.sub("[:=]", ": ", mapping[1] or mapping[2] or "")
                options[key] = yaml.load(f"{{{pairs}}}", yaml.BaseLoader)  # 007 stays a name
            else:
                options[key] = read(text)
        except (AssertionError, IndexError, RecursionError, ValueError, yaml.YAMLError):
            raise InputError(
                f"The option {key}={text} cannot be read. Check its brackets."
            ) from None
    return options


def _keep_freed_memory() -> None:
    """glibc gives each freed feature map back to the kernel, and faults it in for the next one.

    That costs a tenth of a pass on a CPU. It also gives each thread a heap of its own, where
    others cannot use what is freed. The settings are the whole process's, so only the commands
    make them, not the Python functions.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, most_heaps = -1, -3, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(most_heaps, 1)
