"""The state that training resumes from: written whole or not at all, read without running code."""

from __future__ import annotations

import io
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from logging import Logger
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.storage.ownership import Folder, Record
from qd4v_core.storage.run_log import logging_to
from qd4v_core.storage.tensor_files import encode_tensors, is_safetensors
from qd4v_core.storage.torch_files import container_of, read_torch_file
from qd4v_core.storage.upgrades import upgraded_header

FORMAT = 2
STATE = f"{runs.CHECKPOINTS}/state.safetensors"
_UNTRIED = f"{runs.CHECKPOINTS}/untried.safetensors"


def last_checkpoint(run: Path) -> Path | None:
    pointer = run / runs.LAST_CHECKPOINT
    if not pointer.is_file():
        return None
    return run / runs.CHECKPOINTS / Path(pointer.read_text(errors="replace").strip()).name


def read_checkpoint(path: Path, command: str, known_by: str | None = None) -> dict[str, Any]:
    """A file without our header is of format 1 if its model has the tensor `known_by`."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name a checkpoint that {command} wrote.")
    if container_of(path) is None and not is_safetensors(path):
        raise InputError(
            f"{path} is damaged, or was not written by {command}. Copy it again, or name another "
            "checkpoint."
        )
    checkpoint: Any = None if is_safetensors(path) else read_torch_file(path)
    try:
        if known_by is not None and known_by in checkpoint["model"]:
            checkpoint.setdefault("qd4v", {"format": 1})
        version = int(checkpoint["qd4v"]["format"])
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"{path} was not written by {command}. Name a checkpoint that was. Another program's "
            "weights can be given as --backbone."
        ) from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this qd4v reads up to {FORMAT}.")
    return {**checkpoint, "qd4v": upgraded_header(checkpoint["qd4v"])}


def encode_checkpoint(checkpoint: Mapping[str, Any]) -> bytes:
    content = io.BytesIO()  # given the file, torch would hide why a write failed
    torch.save(dict(checkpoint), content)
    return content.getvalue()


@dataclass(frozen=True)
class Checkpoints:
    """All that a task's training may do with its run: keep its state there, and its logs."""

    _run: Folder

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator[Checkpoints]:
        """For work that has no run."""
        with tempfile.TemporaryDirectory() as scratch:
            yield cls(Folder(Record(Path(scratch, runs.RECORD))))

    def last(self) -> Path | None:
        """The ``.pth`` file to resume from. A finished detector goes on from its final one."""
        final = self._run.path / runs.D2_MODEL
        return last_checkpoint(self._run.path) or (final if final.is_file() else None)

    def state(self) -> Path | None:
        """The ``.safetensors`` file to resume from."""
        path = self._run.path / STATE
        return path if path.is_file() else None

    def exist(self) -> bool:
        return bool(self.last() or self.state())

    def keeper(self, identity: Mapping[str, Any]) -> Keeper:
        return Keeper(self._run, identity)

    def remove(self, but: Sequence[str] = ()) -> None:
        """Those that the run wrote."""
        record = self._run.record.read()  # another process may have done the training
        names = [x for x in record.files if runs.top_of(x) == runs.CHECKPOINTS and x not in but]
        # The pointer goes first, so that it never names a file that is gone.
        record.remove(sorted(names, key=lambda name: name != runs.LAST_CHECKPOINT))
        record.remove_empty_folders(runs.LAST_CHECKPOINT)

    def folder(self, name: str) -> Folder:
        """For a framework's logs, or for what the folds have learnt."""
        return self._run.subfolder(name)

    def logging(self, logger: Logger) -> AbstractContextManager[object]:
        """Adds a framework's log to the run's, or that of another process."""
        return logging_to(self._run, logger)

    def require_same(
        self, earlier: Mapping[str, Any], now: Mapping[str, Any], may_change: Sequence[str] = ()
    ) -> None:
        runs.require_same(self._run.path, earlier, now, may_change)


class Keeper:
    """A step may ruin the weights, so a checkpoint becomes the last only when it is accepted:
    once a step has been taken from it with a finite loss. Until then the one before it stays.
    """

    def __init__(self, run: Folder, identity: Mapping[str, Any]) -> None:
        self._run = run
        self.identity = dict(identity)
        self.untried: str | None = None
        self.saved_at = time.monotonic()

    def is_due(self, seconds: float) -> bool:
        return time.monotonic() - self.saved_at >= seconds

    def save(self, name: str, checkpoint: Mapping[str, Any]) -> None:
        """As a ``.pth`` file, which the frameworks' own tools read."""
        header = {"format": FORMAT, "identity": self.identity}
        self._write(f"{runs.CHECKPOINTS}/{name}", encode_checkpoint({**checkpoint, "qd4v": header}))

    def save_tensors(self, kind: str, tensors: Mapping[str, Tensor], **header: Any) -> None:
        """Once accepted, they are the run's `STATE`."""
        self._write(_UNTRIED, encode_tensors(kind, tensors, {**header, "identity": self.identity}))

    def _write(self, name: str, content: bytes) -> None:
        self._run.write(name, content)
        self.untried = name
        self.saved_at = time.monotonic()

    def accept(self) -> None:
        if self.untried == _UNTRIED:
            self._run.rename(_UNTRIED, STATE)
        elif self.untried is not None:
            self._run.write(runs.LAST_CHECKPOINT, Path(self.untried).name)
            Checkpoints(self._run).remove(but=(runs.LAST_CHECKPOINT, self.untried))
        self.untried = None
