"""A segmenter with its config, and the files that a run keeps of it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qd4v_core import runs
from qd4v_core.data.decoding.bands import Bands, bands_in
from qd4v_core.data.unlabelled import Unlabelled
from qd4v_core.errors import InputError
from qd4v_core.pipeline.task import Files, Record, Stored
from qd4v_core.settings import validated
from qd4v_core.storage.tensor_files import load_strictly, read_tensors, rebuilding
from qd4v_dense.data.masks.data import settled_labels
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.pixels.backbone import BackboneSettings
from qd4v_dense.pixels.decoders import head_of, second_head_in
from qd4v_dense.pixels.fitting import SolverSettings
from qd4v_dense.pixels.fusion import Fusion
from qd4v_dense.pixels.segmenter import Segmenter, SegmenterSettings
from qd4v_dense.pixels.task.config_files import Config, as_python, copied, value_at
from qd4v_dense.pixels.task.plugin import needs_plugin, plugin
from qd4v_dense.pixels.task.presets import Profile
from qd4v_dense.pixels.task.vetting import SECTIONS, for_inference, vet
from qd4v_dense.pixels.tiles import Windows

KIND = "segmenter"
# What mmsegmentation's own tools need beside a run's settings.
_RUNTIME = {
    "custom_imports": {"imports": ["qd4v_dense.seg"]},
    "default_scope": "mmseg",
    "work_dir": "work_dirs/config",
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
class Survey:
    """What checking the data found. `digest` is that of all that is trained on, and `blank` has
    the images with no labelled pixel.
    """

    labels: Labels
    digest: str
    profile: Profile
    blank: frozenset[Path]
    unlabelled: Unlabelled


@dataclass(frozen=True)
class Configured:
    """A `Segmenter` with its resolved config. `record` says how, and on what, it was fitted.

    One that is to be trained has a `survey`, and perhaps a `checkpoint` of SGD to go on from.
    """

    model: Segmenter
    cfg: Config
    record: Record = field(default_factory=dict)
    survey: Survey | None = None
    checkpoint: Mapping[str, Any] | None = None

    @property
    def labels(self) -> Labels:
        if (labels := settled_labels(self.cfg["dataset"])) is None:
            raise InputError("This run does not say what its classes are. Train it again.")
        return labels

    @property
    def bands(self) -> Bands | None:
        return bands_in(self.cfg["dataset"])


def build_model(cfg: Config) -> Segmenter:
    """In plain torch, unless the config asks for something of mmsegmentation's."""
    if needs_plugin(cfg):
        return plugin().build_model(cfg)
    section = cfg["model"]
    settings = SegmenterSettings(
        num_classes=section["decode_head"]["num_classes"],
        backbone=BackboneSettings.of(section["backbone"]),
        head=head_of(section["decode_head"]),
        fusion=validated(Fusion, section.get("fusion") or {}, "model.fusion."),
        windows=Windows.of(section.get("test_cfg") or {}),
        solver=SolverSettings.of(cfg.get("train_cfg") or {}),
        seed=value_at(cfg, "randomness.seed") or 0,
        second_head=head_of(second_head_in(section), "second_head"),
    )
    return Segmenter(settings)


def config_files(segmenter: Configured) -> Files:
    """``config.py``. With the backbone's `spec` in it, `init_model` needs no file but the run's."""
    cfg = copied({**_RUNTIME, **segmenter.cfg})
    cfg["model"]["backbone"]["spec"] = {**asdict(segmenter.model.backbone.spec), "recipe": {}}
    cfg["test_pipeline"] = cfg["test_dataloader"]["dataset"]["pipeline"]
    return {"config.py": as_python(cfg)}


def stored_config(cfg: Config, model: Segmenter) -> Config:
    config: Config = {name: cfg.get(name) for name in SECTIONS}
    config["model"] = for_inference(config["model"])
    config["model"]["backbone"]["spec"] = asdict(model.backbone.spec)
    return config


def store(segmenter: Configured) -> Stored:
    config = _encode(stored_config(segmenter.cfg, segmenter.model))
    return Stored(segmenter.model.state_dict(), {"config": config})


def config_in(stored: Stored, path: Path) -> Config:
    """`path` is for messages."""
    with rebuilding(path, KIND):
        config = {name: _decode(stored.header["config"][name]) for name in SECTIONS}
        vet(config, path)
    return config


def restore(stored: Stored, path: Path) -> Configured:
    cfg = config_in(stored, path)
    with rebuilding(path, KIND):
        segmenter = Configured(build_model(cfg).eval(), cfg, stored.header["record"])
    load_strictly(segmenter.model, stored.tensors, path)
    return segmenter


def read_segmenter(path: Path) -> Stored:
    return Stored(*read_tensors(path, KIND))


def load_segmenter(run: Path) -> Configured:
    """Reads one file: no network, no pickle, and not the run's ``config.py``."""
    path = runs.model_file(run)
    return restore(read_segmenter(path), path)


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
