"""Translates what earlier releases stored into today's keys, as a file is opened.

A table's keys are dotted paths. A path goes through every item of a list, and ``*`` stands for
every key of a dict. Nothing else is touched, since a key may be the name of a user's class.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from qd4v_core.runs import MARKER

T = TypeVar("T")

# In a run's config file, in a model's header, and as dotted keys in an identity.
_SETTINGS = {
    "rate": "lr",
    "rates": "lrs",
    "share": "fraction",
    "pictures": "images",
    "check_pictures": "check_images",
    "report_pictures": "report_images",
    "--rate": "--lr",
    "QD4V.OUTPUTS": "BRANCHES",
    "model.backbone.outputs": "branches",
    "train_cfg.max_cells": "max_locations",
    "dataset.picture_suffix": "image_suffix",
    "train_dataloader.dataset.picture_suffix": "image_suffix",
    "val_dataloader.dataset.picture_suffix": "image_suffix",
    "test_dataloader.dataset.picture_suffix": "image_suffix",
}
_TYPES = {"QDLoadPicture": "QDLoadImage"}
_TARGETS = {"blind": "invariant"}

# In metrics.json, invariance.json, subsets.json and steps.jsonl, and in a header's record.
_RESULTS = {
    "pictures": "images",
    "outputs": "branches",
    "rate": "lr",
    "chosen.rate": "lr",
    "subsets.outputs": "branches",
    "invariance.pictures": "images",
    "shift.*.pictures": "images",
    "fit.rate": "lr",
    "fit.share": "fraction",
    "fit.subsets.outputs": "branches",
    "fit.distilled.pictures": "images",
    "fit.distilled.rate": "lr",
}

# What a header of each kind may lack, with the value that stood for it.
_MISSING: dict[str, dict[str, Any]] = {
    "segmenter": {"record.cross_validation.metric": "mIoU"},
    "detector": {"record.cross_validation.metric": "AP"},
    "readout": {
        "config.split_by": "shuffle",
        "record.report_labels": None,
        "record.fit.crops": None,
    },
}
_MISSING_SETTINGS = {"dataset.split_by": "shuffle", "dataset.empty_images": "background"}
_MISSING_RESULTS = {"learning_curve.gain_interval": None}

# How the first release read a detector's data.
_FIRST_DETECTOR = {
    "QD4V.DATA.SPLIT_BY": "shuffle",
    "QD4V.DATA.EMPTY_IMAGES": "background",
    "QD4V.DATA.CROWDS": "crowds",
}
_LATER_TENSORS = ("fusion.mask_weights", "fusion.keypoint_weights", "fusion.class_calibration")

# How the first release pre-trained, before there were settings for it.
_FIRST_RECIPE = {
    "feature_weight": 0.0,
    "roles": [["colour"], ["detail", "crop"], [], ["position"]],
}


def upgraded_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """Of a safetensors file, or from under ``qd4v`` in a ``.pth`` file.

    A spec's recipe stays as it was stored, because the ensemble's name is a digest of it.
    """
    header = deepcopy(dict(header))
    kind = header.get("kind", "")
    _fill(header, _MISSING.get(kind, {}))
    if kind == "readout":
        _fill(header, {"record.cross_validation.metric": header["targets"]["metric"]})
        if header["config"].get("view") == "auto":
            header["config"]["view"] = header["view"]["frame"]
    if kind == "detector":
        header["config"] = {**_FIRST_DETECTOR, **header["config"]}
    if "config" in header:
        header["config"] = upgraded_config(header["config"])
    if "record" in header:
        header["record"] = upgraded_results(header["record"])
    for section, key in [*_places(header, "identity"), *_places(header, "record.identity")]:
        if key in section:
            section[key] = _upgraded_identity(section[key])
    return header


def is_runs_config(path: Path) -> bool:
    """Only such a file is translated. In a config of the user's, an old name is a mistake."""
    return path.name in ("config.yaml", "config.py") and (path.parent / MARKER).is_file()


def upgraded_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of any command. Its sections may be nested, or its keys dotted."""
    config = _renamed(config, _SETTINGS)
    _fill(config, _MISSING_SETTINGS)
    for section in _all_dicts(config):
        if str(section.get("type")) in _TYPES:
            section["type"] = _TYPES[section["type"]]
    if "diversity" in config:  # pre-training's
        _rename_targets(config)
    if config.get("view") == "auto" and config.get("method", "probe") != "probe":
        config["view"] = "centre"  # with which a readout was fine-tuned
    return config


def upgraded_detector_config(merged: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys of a run's config, which Detectron2 has merged into today's defaults."""
    if "QD4V.OUTPUTS" in merged and merged["QD4V.BRANCHES"] == "all":
        merged = {**merged, "QD4V.BRANCHES": ""}
    return upgraded_config(merged)


def upgraded_detector_tensors(stored: Mapping[str, T], unfitted: Mapping[str, T]) -> dict[str, T]:
    """Those that came with format 3 are taken from an `unfitted` model, and change nothing."""
    return {**{name: unfitted[name] for name in _LATER_TENSORS}, **stored}


def subsets_by_weight(branches: Sequence[str], weights: Sequence[float]) -> list[dict[str, Any]]:
    """For pruning a detector that recorded no subsets: the heaviest, in the same proportions."""
    order = sorted(range(len(weights)), key=lambda index: -weights[index])
    subsets = []
    for count in range(1, len(order) + 1):
        kept = sorted(order[:count])
        total = sum(weights[index] for index in kept)
        fractions = [weights[index] / total for index in kept]
        subsets.append({"branches": [branches[index] for index in kept], "weights": fractions})
    return subsets


def upgraded_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A pre-training's settings, with those that it did not store."""
    return {**_FIRST_RECIPE, **upgraded_config(recipe)}


def fixed_when_resumed(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """How a stopped pre-training began, if there was no setting for that. No config changes it."""
    return {} if "split_by" in recipe else {"split_by": "name"}


def upgraded_results(results: Mapping[str, Any]) -> dict[str, Any]:
    results = _renamed(results, _RESULTS)
    _fill(results, _MISSING_RESULTS)
    if (folds := results.get("cross_validation")) and "units" not in folds:
        folds["interval"] = None  # it took no account of groups and folds, and was too narrow
    if "task" in results:  # metrics.json
        results.setdefault("warnings", [])
        if folds:
            folds.setdefault("metric", results.get("metric"))
        if "branches" in results:
            results.setdefault("sources", [results.get("backbone")] * len(results["branches"]))
    if results.get("task") in ("pretraining", "invariance"):
        _rename_targets(results)
    return results


def upgraded_splits(splits: Mapping[str, Any]) -> dict[str, Any]:
    return {"split_by": "shuffle" if "shuffled" in splits else "name", **splits}


def upgraded_export(metadata: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
    """Of an ONNX file whose graph has these `outputs`. Format 1 did not name its kind."""
    if metadata["qd4v"]["format"] > 1:
        return metadata
    missing: dict[str, Any] = {"origin": {"root": None, "numbering": {}}}
    if "mask" in outputs:
        kind = "segmenter"
        missing.update(mask_values=None, ignore_index="none", sizing=None, max_side=None)
    elif "boxes" in outputs:
        kind = "detector"
        missing["limits"] = {}
    else:
        kind = "readout"
        names = metadata["classes"]
        as_points = [f"{name[:-2]} {axis}" for name in names[::2] for axis in "xy"]
        regressed = "keypoints" if names == as_points else "numbers"
        missing["targets"] = "classes" if "probabilities" in outputs else regressed
    return {**missing, **metadata, "qd4v": {**metadata["qd4v"], "kind": kind}}


def _upgraded_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Beside settings, it has phrases such as "the pictures' digest"."""
    found = {key.replace("picture", "image"): x for key, x in upgraded_config(identity).items()}
    if "the teacher's checksum" in found and found.get("--backbone"):  # a small student's
        found.setdefault("the decoder", "QDPyramidHead")
    return found


def _renamed(stored: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Where both names were stored, today's overrode the other unless it was empty."""
    renamed = deepcopy(dict(stored))
    for path, name in names.items():
        for section, old in _places(renamed, path):
            if old in section:
                value = section.pop(old)
                new = ".".join([*old.split(".")[:-1], name])
                if section.get(new) in (None, ""):
                    section[new] = value
    return renamed


def _fill(stored: dict[str, Any], missing: Mapping[str, Any]) -> None:
    for path, value in missing.items():
        for section, key in _places(stored, path):
            section.setdefault(key, deepcopy(value))


def _places(tree: object, path: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each dict that has the path's last part or could have it, with that key."""
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from _places(item, path)
    elif isinstance(tree, dict):
        first, _, rest = path.partition(".")
        if path in tree or not rest:
            yield tree, path
        else:
            yield from _places(list(tree.values()) if first == "*" else tree.get(first), rest)


def _rename_targets(stored: Mapping[str, Any]) -> None:
    for member in _all_dicts(stored.get("targets")):
        for transform, target in member.items():
            member[transform] = _TARGETS.get(str(target), target)


def _all_dicts(tree: object) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from _all_dicts(item)
