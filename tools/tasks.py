"""Tells what kind of model a run holds, so that only its own framework is imported."""

from pathlib import Path

from qd4v_pretrain.core.errors import InputError

_COMMANDS = {"segmenter": "train-seg", "detector": "train-det", "readout": "linear-eval"}


def model_kind(run: Path) -> object:
    from qd4v_pretrain.core.runs import model_file
    from qd4v_pretrain.core.storage.tensor_files import kind_of

    return kind_of(model_file(run))


def require_kind(run: Path, what: str, *kinds: str) -> object:
    """Any other kind of file is left to its reader to refuse."""
    if (kind := model_kind(run)) in _COMMANDS and kind not in kinds:
        raise InputError(
            f"{run} holds a {kind}, and `{what}` is for {' and '.join(f'{x}s' for x in kinds)}. "
            f"Pass a run of {' or '.join(_COMMANDS[x] for x in kinds)}."
        )
    return kind


def require_segmenter(run: Path, what: str) -> None:
    require_kind(run, what, "segmenter")
