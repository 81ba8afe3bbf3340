"""The one place where a segmentation config is read and completed.

`resolve` settles a run's config, and nothing changes it afterwards. Whoever needs a variant gets a
copy from here.
"""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from qd4v_core.data.decoding.bands import Bands, as_settings, bands_in, in_range, numbers_of
from qd4v_core.data.finding.words import SPLITS
from qd4v_core.data.sides import has_sides
from qd4v_core.devices import choose_dtype
from qd4v_core.errors import InputError, require
from qd4v_core.models.defaults import FAMILIES, PRESETS
from qd4v_core.models.loading import parse_sources
from qd4v_core.progress import log
from qd4v_core.settings import SEED, checked
from qd4v_core.storage.upgrades import upgraded_config
from qd4v_dense.data.masks.data import SETTINGS
from qd4v_dense.data.masks.drawing import default_palette
from qd4v_dense.data.masks.labels import Labels
from qd4v_dense.data.masks.layouts import Layout
from qd4v_dense.data.sizing import Sizing
from qd4v_dense.pixels.task.config_files import (
    Config,
    copied,
    datasets_in,
    read_plainly,
    value_at,
    with_value,
)
from qd4v_dense.pixels.task.options import check_keys, check_option
from qd4v_dense.pixels.task.plugin import LOADERS, plugin, uses_solver
from qd4v_dense.pixels.task.vetting import OWN_TYPES

_OF_THE_START = {
    "spec": None,
    "branches": "all",
    "output_stride": 16,
    "dilations": None,
    "detail": False,
    "context": False,
    "twice": (),
}
_OWN_TYPES = {key: kind for key, kind in OWN_TYPES.items() if not key.endswith(".dataset")}
_OWN_STEPS = {"LoadImageFromFile": "QDLoadImage", "LoadAnnotations": "QDLoadMask"}


def read_config(
    path: Path, options: Mapping[str, Any], device: torch.device | None = None
) -> Config:
    """The file, with `options` merged in. Those have dotted keys, as ``--cfg-options`` has, and
    perhaps the flags ``amp``, ``max_side`` and ``invariant_to``.
    """
    options = dict(options)
    amp = options.pop("amp", False)
    max_side = options.pop("max_side", None)
    needed = options.pop("invariant_to", ())
    cfg = written = _read_file(path)
    for name in [needed] if isinstance(needed, str) else needed:
        checked("--invariant-to", name, str, choices=FAMILIES)
        expected = f"left out, as {path} trains by SGD, on the views that its pipeline makes"
        require(uses_solver(cfg), "--invariant-to", name, expected)
        options[f"train_cfg.{name}"] = True
    for key, value in options.items():
        try:
            cfg = with_value(cfg, key, value)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"The option {key}={value!r} does not fit {path}: {error}") from None
    is_detail = value_at(cfg, "model.decode_head.type") == "QDDetailHead"
    if is_detail:
        # What the file says of a linear head does not hold for the one that an option put there.
        for key in ("in_index", "norm_eval"):
            if f"model.decode_head.{key}" not in options:
                cfg["model"]["decode_head"].pop(key, None)
    if (preset := cfg.get("preset")) is not None:
        checked("preset", preset, str, choices=PRESETS)
        if not (is_detail and uses_solver(cfg)):
            raise InputError(
                f"A preset is for a QDDetailHead on frozen backbones, which {path} does not "
                "have. Leave out the config, or name folder_detail.py. For the linear head, name "
                "folder_qd.py, and no preset."
            )
    for key in options:  # only now, since a later option may change a section's type
        check_option(written, cfg, key)
    check_keys(path, cfg)
    _adopt_datasets(path, cfg, options.get("dataset.root"))
    require(not cfg.get("resume"), "resume", cfg.get("resume"), "left out: pass --resume")
    start = cfg.get("load_from")
    require(start is None or isinstance(start, str), "load_from", start, "a finished run's path")
    backbone = cfg["model"]["backbone"]
    if backbone.get("source") is not None:
        backbone.pop("spec", None)  # that of a run's resolved config may be another's
        parse_sources(backbone["source"])
    checked("seed", cfg.setdefault("randomness", {}).setdefault("seed", 0), int, "", **SEED)
    if amp:
        _mix_precision(cfg, device)
    limits = _size_steps(cfg)
    if checked("whole_scenes", cfg.get("whole_scenes"), bool | None) is not None:
        expected = "left out, as this config's pipelines have no QDLimitSize"
        require(bool(limits), "--whole-scenes", cfg["whole_scenes"], expected)
    if max_side is not None:
        require(isinstance(max_side, int) and max_side >= 32, "--max-side", max_side, "32 or more")
        if not limits:
            raise InputError("This config's pipelines have no QDLimitSize. Leave out --max-side.")
    for step in limits:
        step["max_side"] = max_side or checked("max_side", step.get("max_side"), int, gt=0)
    return cfg


def _read_file(path: Path) -> Config:
    if not path.is_file():
        raise InputError(f"The config {path} does not exist. Check the path, or leave it out.")
    try:
        cfg = read_plainly(path) or plugin().read_config(path)
    except InputError:
        raise
    except Exception as error:  # a config is a program, and may raise anything
        raise InputError(f"The config {path} cannot be read: {error!r}. Correct it.") from None
    for section, kind in _OWN_TYPES.items():
        if value_at(cfg, f"{section}.type") != kind:
            raise InputError(
                f"{path}: {section}.type must be '{kind}'. Start from configs/folder_qd.py."
            )
    is_a_runs = value_at(cfg, "train_dataloader.dataset.part") and value_at(cfg, "dataset.classes")
    return upgraded_config(cfg) if is_a_runs else cfg


def _adopt_datasets(path: Path, cfg: Config, root: str | None) -> None:
    """Moves the data loaders' registered data sets into the section ``dataset``.

    Val is reported on if the test loader has the same one, as in mmsegmentation's own configs.
    """
    registered: dict[str, Any] = {}
    for split, name in zip(SPLITS, LOADERS, strict=True):
        section = value_at(cfg, f"{name}.dataset")
        require(isinstance(section, Mapping), f"{name}.dataset", section, "a data set's config")
        if section.get("type") == "QDSegDataset":
            continue
        sections = [_under(root, own) for own in datasets_in(section)]
        if sections != registered.get("val"):
            registered[split] = sections
        steps = section.get("pipeline") or value_at(section, "dataset.pipeline")
        steps = steps or [{"type": x} for x in (*_OWN_STEPS, "PackSegInputs")]
        steps = [{"type": _OWN_STEPS[x["type"]]} if x["type"] in _OWN_STEPS else x for x in steps]
        cfg[name]["dataset"] = {"type": "QDSegDataset", "pipeline": steps}
    given = {key: x for key, x in (cfg.get("dataset") or {}).items() if x is not None}
    if registered and "train" not in registered:
        raise InputError(f"{path}: train_dataloader has no registered data set, as the others do.")
    if registered:
        labels = {} if "classes" in given else plugin().labels_of([*chain(*registered.values())])
        root = registered["train"][0]["data_root"]
        cfg["dataset"] = {**labels, **given, "root": root, "registered": registered}
    elif root is not None and given.get("registered"):  # a run's resolved config, on other data
        for section in (cfg, *(cfg[name] for name in LOADERS)):
            section["dataset"]["registered"] = {}


def _under(root: str | None, section: Mapping[str, Any]) -> Config:
    """A registered data set with no pipeline, and under `root` if there is one."""
    kept = {key: x for key, x in section.items() if key not in ("pipeline", "test_mode")}
    return {**kept, "data_root": str(Path(root or kept.get("data_root") or ".").resolve())}


def _mix_precision(cfg: Config, device: torch.device | None) -> None:
    """mmengine's wrapper, which covers the heads too, is only for SGD on GPUs."""
    cfg["model"]["backbone"]["amp"] = True
    if device is None or device.type != "cuda" or uses_solver(cfg):
        return
    if cfg["optim_wrapper"].get("type", "OptimWrapper") == "OptimWrapper":
        dtype = str(choose_dtype("mixed", device)).removeprefix("torch.")
        cfg["optim_wrapper"].update(type="AmpOptimWrapper", dtype=dtype)


def _loaders_pipelines(cfg: Config) -> list[list[Config]]:
    return list(filter(None, (value_at(cfg, f"{name}.dataset.pipeline") for name in LOADERS)))


def _pipelines(cfg: Config) -> list[list[Config]]:
    others = (cfg.get("test_pipeline"), cfg.get("tta_pipeline"))
    return [*_loaders_pipelines(cfg), *filter(None, others)]


def _size_steps(cfg: Config) -> list[Config]:
    return [step for own in _pipelines(cfg) for step in own if step["type"] == "QDLimitSize"]


def with_sizing(written: Config, sizing: Sizing | None) -> Config:
    """In every pipeline, so that mmsegmentation's own tools keep to the run's scale too."""
    cfg = copied(written)
    if sizing is not None:
        for step in _size_steps(cfg):
            step["learnt"] = sizing._asdict()
    return cfg


def _stop_mirroring(cfg: Config) -> None:
    """A mirrored "left hand" is a right hand. A step that swaps such labels is left as it is."""

    def mirrors(step: Mapping[str, Any]) -> bool:
        flips = step["type"] == "RandomFlip" and step.get("prob") not in (None, 0)
        return flips and not step.get("swap_seg_labels")

    for pipeline in _pipelines(cfg):
        pipeline[:] = [step for step in pipeline if not mirrors(step)]
        for views in (step for step in pipeline if step["type"] == "TestTimeAug"):
            choices = ([x for x in own if not mirrors(x)] for own in views["transforms"])
            views["transforms"] = list(filter(None, choices))
    if value_at(cfg, "train_cfg.flip"):
        cfg["train_cfg"]["flip"] = False
    if value_at(cfg, "train_cfg.turns") == "auto":  # a side may be the image's own
        cfg["train_cfg"]["turns"] = False


def with_choices(written: Config, chosen: Mapping[str, Any]) -> Config:
    """A preset fills in only what is not set."""
    cfg = written
    for key, value in chosen.items():
        if value_at(cfg, key) is None:
            cfg = with_value(cfg, key, value)
    return cfg


def resolve(
    written: Config, layout: Layout, labels: Labels, start: tuple[Path, Config] | None = None
) -> Config:
    """With what the data says, and the backbone of the run to `start` from."""
    cfg = copied(written)
    cfg["dataset"] = dataset = {**asdict(layout), **asdict(labels)}
    for name, part in LOADERS.items():
        own = cfg[name]["dataset"]
        for key in own.keys() & SETTINGS:
            if own.get("part") is None:  # else this is a run's resolved config
                raise InputError(f"{name}.dataset.{key} belongs in the section `dataset`. Move it.")
        own.update(copied(dataset), part=part)
    for head in _heads_of(cfg):
        head["num_classes"] = len(labels.classes)
    _use_bands(cfg, in_range(layout.bands, value_at(written, "dataset.value_range")))
    if has_sides(labels.classes):
        log.info("Some classes name a side, such as left or right, so no image is mirrored.")
        _stop_mirroring(cfg)
    if start is not None:
        path, earlier = start
        cfg["load_from"] = str(path.resolve())
        backbone = cfg["model"]["backbone"]
        backbone["source"] = None
        for key, default in _OF_THE_START.items():
            backbone[key] = earlier["model"]["backbone"].get(key, default)
        if second_head := earlier["model"].get("second_head"):
            cfg["model"]["second_head"] = copied(second_head)
    return cfg


def on_trial(written: Config, layout: Layout) -> Config:
    """With made-up classes, to find its mistakes before a long pass over the data."""
    cfg = resolve(written, layout, Labels(["a", "b", "c"], default_palette(3), [0, 1, 2]))
    for head in _heads_of(cfg):
        head.pop("out_channels", None)  # it has to match the real classes
    return cfg


def with_data(resolved: Config, dataset: Mapping[str, Any]) -> Config:
    """On the data that this ``dataset`` section describes."""
    cfg = copied(resolved)
    for section in (cfg, *(cfg[name] for name in LOADERS if name in cfg)):
        section["dataset"].update(copied(dataset))
    _use_bands(cfg, bands_in(dataset))
    return cfg


def _use_bands(cfg: Config, bands: Bands | None) -> None:
    """In every pipeline, so that mmsegmentation's own tools read a run's images as it does."""
    if bands is None:
        return
    cfg["dataset"].update(as_settings(bands))
    for pipeline in _loaders_pipelines(cfg):
        if numbers_of(bands) and all(step["type"] != "QDLoadImage" for step in pipeline):
            raise InputError("Only QDLoadImage takes bands. Begin each pipeline with it.")
    for step in chain(*_pipelines(cfg)):
        if step["type"] == "QDLoadImage":
            step.update(as_settings(bands))


def _heads_of(cfg: Config) -> list[Config]:
    sections = (cfg["model"]["decode_head"], cfg["model"].get("auxiliary_head") or [])
    return [head for own in sections for head in (own if isinstance(own, list) else [own])]
