"""A run's ``model.safetensors``: every weight, and all that is needed to rebuild the segmenter."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.runner import CheckpointLoader
from mmengine.runner.checkpoint import load_from_local
from mmseg.registry import MODELS
from torch import Tensor

from qd4v_core import runs
from qd4v_core.errors import InputError
from qd4v_core.storage.tensor_files import (
    damaged,
    is_ours,
    load_strictly,
    read_tensors,
    rebuilding,
    write_tensors,
)
from qd4v_dense.data.masks.data import settled_labels
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import AS_FIRST_RELEASED
from qd4v_dense.seg.vetting import SECTIONS, for_inference, vet

# What mmsegmentation's own tools need beside those.
_RUNTIME = {
    "custom_imports": {"imports": ["qd4v_dense.seg"]},
    "default_scope": "mmseg",
    "test_cfg": {"type": "TestLoop"},
    "tta_model": {"type": "QDTTAModel"},
    "visualizer": {
        "type": "SegLocalVisualizer",
        "name": "visualizer",
        "vis_backends": [{"type": "LocalVisBackend"}],
    },
    "default_hooks": {"visualization": {"type": "SegVisualizationHook"}},
}


@dataclass(frozen=True)
class Segmenter:
    """A fitted `QDSegmentor`, its config, and `record`: how, and on what, it was fitted."""

    model: Any
    cfg: Config
    record: dict[str, Any]

    @property
    def labels(self) -> Labels:
        if (labels := settled_labels(self.cfg.dataset)) is None:
            raise InputError("This run does not say what its classes are. Train it again.")
        return labels


def build_model(cfg: Config) -> Any:
    with DefaultScope.overwrite_default_scope("mmseg"), warnings.catch_warnings():
        # mmsegmentation's remarks on its own code and defaults, which a user cannot act on.
        warnings.filterwarnings("ignore", ".*(build_loss|avg_non_ignore|binary segmentation)")
        return revert_sync_batchnorm(MODELS.build(cfg.model))


def write_config(segmenter: Segmenter, run: Path) -> None:
    """``config.py``. With the backbone's `spec` in it, `init_model` needs no file but the run's."""
    cfg = Config({**copy.deepcopy(_RUNTIME), **segmenter.cfg.to_dict()})
    cfg.model.backbone.spec = {**asdict(segmenter.model.backbone.spec), "recipe": {}}
    cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline
    # mmengine's own formatter takes many seconds over a long list of classes.
    lines = (
        f"{key} = {pformat(value, width=100, compact=True, sort_dicts=False)}\n"
        for key, value in cfg.to_dict().items()
    )
    runs.write_text(run / "config.py", "".join(lines))


def stored_config(cfg: Config, model: Any) -> dict[str, Any]:
    config = {name: value for name, value in cfg.to_dict().items() if name in SECTIONS}
    config["model"] = for_inference(config["model"])
    config["model"]["backbone"]["spec"] = asdict(model.backbone.spec)
    return {**dict.fromkeys(SECTIONS), **config}


def save_segmenter(segmenter: Segmenter, run: Path) -> None:
    config = _encode(stored_config(segmenter.cfg, segmenter.model))
    header = {"config": config, "record": segmenter.record}
    write_tensors(run / runs.MODEL, "segmenter", segmenter.model.state_dict(), header)


def read_segmenter(path: Path) -> tuple[dict[str, Tensor], Config, dict[str, Any]]:
    """The tensors, config and record."""
    tensors, header = read_tensors(path, "segmenter")
    try:
        config = {name: _decode(header["config"][name]) for name in SECTIONS}
        vet(config, path)
        config["dataset"] = {**AS_FIRST_RELEASED, **config["dataset"]}
        return tensors, Config(config), header["record"]
    except (KeyError, TypeError) as error:
        raise damaged(path, f"its header describes no segmenter ({error!r})") from None


def load_segmenter(run: Path) -> Segmenter:
    """Reads that one file: no network, no pickle, and not the run's ``config.py``."""
    path = runs.model_file(run)
    tensors, cfg, record = read_segmenter(path)
    with rebuilding(path, "segmenter"):
        segmenter = Segmenter(build_model(cfg).eval(), cfg, record)
    load_strictly(segmenter.model, tensors, path)
    return segmenter


@CheckpointLoader.register_scheme(prefixes=r"(?!\w+://).*\.safetensors$")
def load_from_safetensors(filename: str, map_location: Any) -> dict[str, Any]:
    """Lets `init_model`, ``load_from`` and mmsegmentation's test script read a run's weights."""
    path = Path(filename).expanduser()
    if not (path.is_file() and is_ours(path)):
        return load_from_local(filename, map_location)
    tensors, cfg, _ = read_segmenter(path)
    meta = {"classes": list(cfg.dataset.classes), "palette": list(cfg.dataset.palette)}
    return {"state_dict": tensors, "meta": {"dataset_meta": meta}}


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
