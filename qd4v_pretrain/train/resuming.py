"""Saves all that a pre-training run needs to go on exactly, as safetensors."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qd4v_pretrain.core import runs
from qd4v_pretrain.core.ownership import rename
from qd4v_pretrain.core.storage.tensor_files import (
    checksum,
    load_strictly,
    read_tensors,
    write_tensors,
)
from qd4v_pretrain.data.folders import Pictures
from qd4v_pretrain.models.ensemble import Ensemble
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.optimisation import load_optimiser, optimiser_tensors
from qd4v_pretrain.train.recipe import Recipe

STATE = Path(runs.CHECKPOINTS, "state.safetensors")
_UNTRIED = STATE.with_name("untried.safetensors")
_KIND = "pre-training state"
_PICTURES = "the pictures' digest"
# These say where things are or how to do the work. The result is the same, but for rounding.
_FREE = (
    *("data", "backbone", "class_list", "check_pictures", "accumulate", "compile", "workers"),
    *("keep_gb", "save_seconds", "report_pictures"),
)
_RESCUES = ("rate", "diversity_weight", "precision")  # what one changes after a NaN


def identify(recipe: Recipe, ensemble: Ensemble, pictures: Pictures) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues, wherever the files now lie."""
    frozen = {k: v for k, v in ensemble.state_dict().items() if not k.startswith("members.")}
    return {
        **{name: value for name, value in asdict(recipe).items() if name not in _FREE},
        _PICTURES: digest_of(pictures),
        "the backbone's checksum": checksum(frozen, {}),
    }


def digest_of(pictures: Pictures) -> str:
    digest = hashlib.sha256(repr(pictures.labels).encode())
    for path in pictures.paths:
        digest.update(os.fsencode(f"{path.name}/{path.stat().st_size}/"))
    return digest.hexdigest()[:16]


def stored_digest(run: Path) -> object:
    """Of the pictures that the stopped run there trains on."""
    return read_tensors(run / STATE, _KIND)[1]["identity"].get(_PICTURES)


def require_same(run: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    runs.require_same(run, earlier, now, _RESCUES)


def save_state(trainer: Trainer, identity: Mapping[str, Any], run: Path) -> None:
    """It is not resumed from before `accept_state`: the last step may have ruined the weights."""
    tensors = {**trainer.state.state_dict(), **optimiser_tensors(trainer.optimiser)}
    header = {"step": trainer.step, "identity": identity, "scaler": trainer.scaler.state_dict()}
    runs.make_folder((run / STATE).parent)
    write_tensors(run / _UNTRIED, _KIND, tensors, header)


def accept_state(run: Path) -> None:
    """Once a step has been taken from the saved state, with a finite loss."""
    rename(run / _UNTRIED, run / STATE)


def load_state(trainer: Trainer, identity: Mapping[str, Any], run: Path) -> None:
    tensors, header = read_tensors(run / STATE, _KIND)
    require_same(run, header["identity"], identity)
    load_optimiser(trainer.optimiser, tensors)
    load_strictly(trainer.state, tensors, run / STATE)
    if header["scaler"] and trainer.scaler.is_enabled():
        trainer.scaler.load_state_dict(header["scaler"])
    if trainer.updates is not None:
        trainer.updates.write()
    trainer.step = header["step"]
