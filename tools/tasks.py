"""Tells what kind of model a run holds, so that only its own framework is imported."""

from __future__ import annotations

from pathlib import Path


def holds_detector(run: Path) -> bool:
    from qd4v_pretrain.runs import model_file
    from qd4v_pretrain.tensor_files import kind_of

    return kind_of(model_file(run)) == "detector"
