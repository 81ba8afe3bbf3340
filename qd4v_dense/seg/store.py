"""A run's ``model.safetensors``: every weight, and all that is needed to rebuild the segmenter."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmseg.registry import MODELS

from qd4v_pretrain.errors import InputError
from qd4v_pretrain.runs import MODEL, model_file
from qd4v_pretrain.tensor_files import damaged, load_strictly, read_tensors, write_tensors

_SECTIONS = ("model", "dataset", "test_dataloader", "test_evaluator")


@dataclass(frozen=True)
class Segmenter:
    """A fitted `QDSegmentor`, its config, and `record`: how, and on what, it was fitted."""

    model: Any
    cfg: Config
    record: dict[str, Any]


def build_model(cfg: Config) -> Any:
    with DefaultScope.overwrite_default_scope("mmseg"), warnings.catch_warnings():
        # mmsegmentation's remarks on its own code and defaults, which a user cannot act on.
        warnings.filterwarnings("ignore", ".*(build_loss|avg_non_ignore)")
        return MODELS.build(cfg.model)


def save_segmenter(segmenter: Segmenter, run: Path) -> None:
    config = {name: _encode(segmenter.cfg[name]) for name in _SECTIONS}
    config["model"]["backbone"].update(source=None, spec=asdict(segmenter.model.backbone.spec))
    header = {"config": config, "record": segmenter.record}
    write_tensors(run / MODEL, "segmenter", segmenter.model.state_dict(), header)


def load_segmenter(run: Path) -> Segmenter:
    """Reads that one file: no network, no pickle, and not the run's ``config.py``."""
    path = model_file(run)
    tensors, header = read_tensors(path, "segmenter")
    try:
        cfg = Config({name: _decode(header["config"][name]) for name in _SECTIONS})
        segmenter = Segmenter(build_model(cfg).eval(), cfg, header["record"])
    except (KeyError, TypeError, ValueError, AttributeError, InputError) as error:
        raise damaged(path, f"its header describes no segmenter ({error!r})") from None
    load_strictly(segmenter.model, tensors, path)
    return segmenter


def _encode(value: Any) -> Any:
    """JSON has no tuples, and mmcv's transforms tell them from lists."""
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_encode(item) for item in value]
        return {"__tuple__": items} if isinstance(value, tuple) else items
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        if "__tuple__" in value:
            return tuple(_decode(value["__tuple__"]))
        return {key: _decode(item) for key, item in value.items()}
    return [_decode(item) for item in value] if isinstance(value, list) else value
