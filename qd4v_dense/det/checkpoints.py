"""Detectron2's checkpoints, written whole or not at all, and read without running any code."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import HookBase
from torch import nn

from qd4v_pretrain import runs
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.tensor_files import damaged, describe_faults, find_faults

FORMAT = 1
FINAL = Path(runs.CHECKPOINTS, runs.D2_MODEL)
_LAST = Path(runs.CHECKPOINTS, "last_checkpoint")


def last_checkpoint(run: Path) -> Path | None:
    if (run / _LAST).is_file():
        return run / runs.CHECKPOINTS / Path((run / _LAST).read_text().strip()).name
    return run / runs.D2_MODEL if (run / runs.D2_MODEL).is_file() else None


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name a checkpoint that train-det wrote.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["qd4v"]["format"])
    except (pickle.UnpicklingError, KeyError, TypeError, IndexError):
        raise InputError(f"{path} was not written by train-det. Name one that was.") from None
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise damaged(path, str(error).partition(". ")[0] or "it is cut off") from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this qd4v reads up to {FORMAT}.")
    return checkpoint


def load_weights(model: nn.Module, checkpoint: Mapping[str, Any], path: Path) -> None:
    """Strictly, where Detectron2 would only warn."""
    if faults := find_faults(model.state_dict(), checkpoint["model"]):
        raise InputError(
            f"{path} does not fit this detector: {describe_faults(faults)}. "
            "Use the config, backbone and classes that it was trained with."
        )
    model.load_state_dict(checkpoint["model"])


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any]) -> None:
    with runs.atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(dict(checkpoint), file)


class _Checkpointer(DetectionCheckpointer):
    def tag_last_checkpoint(self, name: str) -> None:
        """Left to the hook: the last step may have ruined these weights."""


class CheckpointHook(HookBase):
    """A checkpoint becomes the last once a step has been taken from it with a finite loss. Until
    then the one before it stays, so a crash while writing loses nothing either.
    """

    def __init__(self, run: Path, period: int, identity: Mapping[str, Any]) -> None:
        self.run, self.period = run, period
        self.header = {"format": FORMAT, "identity": dict(identity)}
        self.untried: str | None = None

    def after_step(self) -> None:
        trainer, folder = self.trainer, self.run / runs.CHECKPOINTS
        if self.untried:
            self._accept(self.untried)
        final = trainer.iter + 1 == trainer.max_iter
        if final or (trainer.iter + 1) % self.period == 0:
            name = FINAL.stem if final else f"model_{trainer.iter:07d}"
            runs.make_folder(folder)
            saver = _Checkpointer(trainer.model, str(folder), trainer=trainer)
            try:
                saver.save(name, iteration=trainer.iter, qd4v=self.header)
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"{folder} cannot be written to ({error}). Free some space, and --resume."
                ) from None
            self.untried = f"{name}.pth"
        if final:
            if not all(weight.isfinite().all() for weight in trainer.model.parameters()):
                raise FloatingPointError
            self._accept(FINAL.name)

    def _accept(self, name: str) -> None:
        runs.write_text(self.run / _LAST, name)
        for old in (self.run / runs.CHECKPOINTS).glob("model_*.pth"):
            if old.name != name:
                old.unlink()
        self.untried = None
