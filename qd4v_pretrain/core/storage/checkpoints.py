"""The state that SGD resumes from: written whole or not at all, and read without running code."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qd4v_pretrain.core import runs
from qd4v_pretrain.core.errors import InputError
from qd4v_pretrain.core.storage.tensor_files import damaged
from qd4v_pretrain.core.storage.torch_files import check_archive, container_of

FORMAT = 1
_LAST = Path(runs.CHECKPOINTS, "last_checkpoint")


def last_checkpoint(run: Path) -> Path | None:
    if not (run / _LAST).is_file():
        return None
    return run / runs.CHECKPOINTS / Path((run / _LAST).read_text(errors="replace").strip()).name


def read_checkpoint(path: Path, command: str) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name a checkpoint that {command} wrote.")
    foreign = InputError(
        f"{path} was not written by {command}. Name a checkpoint that was. Another program's "
        "weights can be given as --backbone."
    )
    try:
        if (container := container_of(path)) is None:
            raise InputError(
                f"{path} is damaged, or was not written by {command}. Copy it again, or name "
                "another checkpoint."
            )
        if container != "zip":
            raise foreign
        check_archive(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["qd4v"]["format"])
    except (pickle.UnpicklingError, KeyError, TypeError, IndexError):
        raise foreign from None
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise damaged(path, str(error).partition(". ")[0] or "it is cut off") from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this qd4v reads up to {FORMAT}.")
    return checkpoint


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any]) -> None:
    content = io.BytesIO()  # given the file, torch would hide why a write failed
    torch.save(dict(checkpoint), content)
    runs.write_bytes(path, content.getbuffer())


class Keeper:
    """A step may ruin the weights, so a checkpoint becomes the last only when it is accepted:
    once a step has been taken from it with a finite loss. Until then the one before it stays.
    """

    def __init__(self, run: Path, identity: Mapping[str, Any]) -> None:
        self.run, self.header = run, {"format": FORMAT, "identity": dict(identity)}
        self.untried: str | None = None

    def save(self, name: str, checkpoint: Mapping[str, Any]) -> None:
        runs.make_folder(self.run / runs.CHECKPOINTS)
        write_checkpoint(self.run / runs.CHECKPOINTS / name, {**checkpoint, "qd4v": self.header})
        self.untried = name

    def accept(self) -> None:
        if self.untried is not None:
            runs.write_text(self.run / _LAST, self.untried)
            runs.remove_checkpoints(self.run, but=(_LAST.name, self.untried))
        self.untried = None
