"""What the scripts share: common flags, and how a mistake ends a command."""

from __future__ import annotations

import argparse
import ctypes
import logging
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log

PathLike = str | Path
BACKBONE_HELP = "a timm ResNet's or ConvNeXt's name, an ensemble, or a state dict"


def training_parser(
    command: str, description: str | None, data: str, needs_work_dir: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"qd4v {command}", description=description)
    parser.add_argument("config", nargs="?", help="a config file; left out, the default")
    parser.add_argument("--data", metavar="DIR", help=data)
    parser.add_argument("--backbone", metavar="NAME|FILE", help=BACKBONE_HELP)
    parser.add_argument(
        "--work-dir", metavar="RUN", required=needs_work_dir, help="where results go"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the run in RUN")
    parser.add_argument("--seed", type=int, help="default: the config's, or 0")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="settings that override the config's",
    )
    add_device(parser)
    return parser


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def shipped_configs() -> Path:
    import qd4v_configs

    return Path(qd4v_configs.__file__).parent


def find_config(name: PathLike, folder: str = "") -> Path:
    """A path as given or, failing that, the shipped config of that name, perhaps in `folder`."""
    path = Path(name)
    inside = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    shipped = (shipped_configs() / inside, shipped_configs() / folder / inside)
    return path if path.exists() else next((found for found in shipped if found.is_file()), path)


def run_command(command: Callable[[], object]) -> int:
    """Run with the log on the console. A user's mistake is one message and exit status 2."""
    _keep_freed_memory()
    handler = logging.StreamHandler(sys.stdout)
    log.addHandler(handler)
    try:
        command()
    except InputError as error:
        print(f"qd4v: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("qd4v: interrupted", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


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


def _keep_freed_memory() -> None:
    """glibc gives each freed feature map back to the kernel, and faults it in for the next one.

    That costs a tenth of a pass on a CPU. The setting is the whole process's, so only the
    commands make it, not the Python functions.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
