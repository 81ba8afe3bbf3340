"""Tells what kind of model a run holds, so that only its own framework is imported."""

from __future__ import annotations

from pathlib import Path

from qd4v_pretrain.errors import InputError


def holds_detector(run: Path) -> bool:
    from qd4v_pretrain.runs import model_file
    from qd4v_pretrain.tensor_files import kind_of

    return kind_of(model_file(run)) == "detector"


def require_segmenter(run: Path, what: str) -> None:
    if holds_detector(run):
        raise InputError(
            f"{run} holds a detector, and `{what}` is for segmenters. Pass a run of train-seg."
        )
