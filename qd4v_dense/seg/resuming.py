"""Finds the checkpoint from which SGD goes on, and marks checkpoints so that it can tell."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader, Runner

from qd4v_pretrain import runs
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log
from qd4v_pretrain.tensor_files import checksum

FORMAT = 1


def identify(cfg: Config, model: Any) -> dict[str, Any]:
    """What a resumed run must share with the one it goes on from. Ask before training."""
    return {
        "the checksum of the backbone": checksum(model.backbone.state_dict(), {}),
        "model.backbone.frozen_stages": model.backbone.frozen_stages,
        "the seed": cfg.randomness.seed,
        "the classes": list(cfg.dataset.classes),
    }


class Mark(Hook):
    def __init__(self, identity: Mapping[str, Any]) -> None:
        self.identity = identity

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["qd4v"] = {"format": FORMAT, "identity": dict(self.identity)}


def resume_point(
    run: Path, model: Any, identity: Mapping[str, Any], *, solver: bool
) -> Path | None:
    """The latest readable checkpoint. With none, as the solver leaves, the run starts again."""
    found = list((run / runs.CHECKPOINTS).rglob("*_[0-9]*.pth"))
    if not found:
        if any((run / name).exists() for name in (runs.MODEL, runs.ENSEMBLE)):
            raise InputError(
                f"{run} holds a finished run with nothing to resume. "
                "Choose another --work-dir, or pass --overwrite."
            )
        return None
    if solver:
        raise InputError(f"{run} holds a run of SGD. Resume it with the config that started it.")
    for path in sorted(found, key=lambda path: -int(re.findall(r"\d+", path.stem)[-1])):
        try:
            stored = CheckpointLoader.load_checkpoint(str(path), "cpu", logger="silent")
            state, mark = stored["state_dict"], stored["meta"]["qd4v"]
        except Exception:  # a run killed while saving leaves a file that can fail in many ways
            log.warning(f"{path} is damaged, and is skipped.")
            continue
        if mark["format"] > FORMAT:
            raise InputError(f"{path} has format {mark['format']}. Upgrade qd4v.")
        # mmengine would load whatever matches, and the old backbone in place of the one named.
        if _shapes(state) != _shapes(model.state_dict()):
            raise InputError(
                f"{path} was trained with another backbone, head or number of classes. "
                "Resume with the flags that started it, or pass --overwrite."
            )
        runs.require_same(run, mark["identity"], identity, may_change=())
        return path
    raise InputError(f"Every checkpoint in {found[0].parent} is damaged. Pass --overwrite.")


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in state.items()}
