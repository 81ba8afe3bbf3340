"""Tells what kind of model a run holds, so that only its own framework is imported."""

from pathlib import Path

from qd4v_pretrain.core.errors import InputError


def model_kind(run: Path) -> object:
    from qd4v_pretrain.core.runs import model_file
    from qd4v_pretrain.core.storage.tensor_files import kind_of

    return kind_of(model_file(run))


def require_segmenter(run: Path, what: str) -> None:
    if (kind := model_kind(run)) in ("detector", "readout"):
        raise InputError(
            f"{run} holds a {kind}, and `{what}` is for segmenters. Pass a run of train-seg."
        )
