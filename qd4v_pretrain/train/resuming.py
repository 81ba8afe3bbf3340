"""Saves all that a pre-training run needs to go on exactly, as safetensors."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.data.fingerprints import fingerprint
from qd4v_core.fitting.optimisers import load_optimiser, optimiser_tensors
from qd4v_core.models.ensemble import Ensemble
from qd4v_core.storage.checkpoints import STATE, Keeper
from qd4v_core.storage.tensor_files import checksum, load_strictly, read_tensors
from qd4v_pretrain.data.folders import ImageFiles
from qd4v_pretrain.train.engine import Trainer
from qd4v_pretrain.train.recipe import Recipe

_KIND = "pre-training state"
_IMAGES = "the images' digest"
# These say where things are or how to do the work. The result is the same, but for rounding.
_FREE = (
    *("data", "backbone", "class_list", "check_images", "accumulate", "compile", "workers"),
    *("keep_gb", "save_seconds", "report_images"),
)
MAY_CHANGE = ("lr", "diversity_weight", "precision")  # what one changes after a NaN


def identify(recipe: Recipe, ensemble: Ensemble, images: ImageFiles) -> dict[str, Any]:
    """What a resumed run must share with the one that it continues, wherever the files now lie."""
    frozen = {k: v for k, v in ensemble.state_dict().items() if not k.startswith("members.")}
    return {
        **{name: value for name, value in asdict(recipe).items() if name not in _FREE},
        _IMAGES: digest_of(images),
        "the backbone's checksum": checksum(frozen, {}),
    }


def digest_of(images: ImageFiles) -> str:
    """Of names and sizes, since a set to pre-train on may be too large to read twice."""
    files = (os.fsencode(f"{path.name}/{path.stat().st_size}/") for path in images.paths)
    return fingerprint([repr(images.labels), *files])[:16]


def stored_digest(run: Path) -> object:
    """Of the images that the stopped run there trains on."""
    return read_tensors(run / STATE, _KIND)[1]["identity"].get(_IMAGES)


def save_state(trainer: Trainer, keeper: Keeper) -> None:
    tensors = {**trainer.state.state_dict(), **optimiser_tensors(trainer.optimiser)}
    keeper.save_tensors(_KIND, tensors, step=trainer.step, scaler=trainer.scaler.state_dict())


def load_state(trainer: Trainer, identity: Mapping[str, Any], run: Path) -> None:
    tensors, header = read_tensors(run / STATE, _KIND)
    runs.require_same(run, header["identity"], identity, MAY_CHANGE)
    load_optimiser(trainer.optimiser, tensors)
    load_strictly(trainer.state, tensors, run / STATE)
    if header["scaler"] and trainer.scaler.is_enabled():
        trainer.scaler.load_state_dict(header["scaler"])
    if trainer.updates is not None:
        if header["format"] == 1 and trainer.recipe.update_rank:
            trainer.updates.restart_from_weights()
        trainer.updates.write()
    trainer.step = header["step"]
