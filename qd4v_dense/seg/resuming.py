"""Finds the checkpoint from which SGD goes on."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import CheckpointLoader

from qd4v_pretrain import runs
from qd4v_pretrain.errors import InputError
from qd4v_pretrain.progress import log


def resume_point(run: Path, model: Any, *, solver: bool) -> Path | None:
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
            state = CheckpointLoader.load_checkpoint(str(path), "cpu", logger="silent")[
                "state_dict"
            ]
        except Exception:  # a run killed while saving leaves a file that can fail in many ways
            log.warning(f"{path} is damaged, and is skipped.")
            continue
        if not _fits(state, model):
            raise InputError(
                f"{path} was trained with another backbone, head or number of classes. "
                "Resume with the flags that started it, or pass --overwrite."
            )
        return path
    raise InputError(f"Every checkpoint in {found[0].parent} is damaged. Pass --overwrite.")


def _fits(state: dict[str, torch.Tensor], model: Any) -> bool:
    """mmengine would load whatever matches, and the old backbone in place of the one named."""
    wanted = model.state_dict()
    if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in wanted.items()}:
        return False
    return all(torch.equal(v, state[k]) for k, v in wanted.items() if k.startswith("backbone."))
