"""Saves ensembles, and loads them from a checkpoint, from foreign weights or by a timm name."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save

from qd4v_pretrain.core.errors import InputError, did_you_mean
from qd4v_pretrain.core.ownership import atomic_path
from qd4v_pretrain.core.runs import ENSEMBLE
from qd4v_pretrain.core.storage.tensor_files import (
    is_ours,
    load_strictly,
    read_tensors,
    rebuilding,
    write_tensors,
)
from qd4v_pretrain.models.branched import BranchedExtractor, dilate
from qd4v_pretrain.models.convert import export_branch, import_ensemble
from qd4v_pretrain.models.ensemble import Ensemble, Preprocessing, Spec
from qd4v_pretrain.models.families import family_of, supported_names
from qd4v_pretrain.models.features import FeatureExtractor

_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pkl", ".tar")


def save_ensemble(ensemble: Ensemble, path: Path | str) -> None:
    write_tensors(Path(path), "ensemble", ensemble.state_dict(), {"spec": asdict(ensemble.spec)})


def save_branch(ensemble: Ensemble, index: int, path: Path) -> None:
    """As a plain timm state dict, in the format that the file's name asks for."""
    tensors = export_branch(ensemble, index)
    with atomic_path(path) as partial, partial.open("wb") as file:
        if path.suffix == ".safetensors":
            file.write(save(tensors))
        else:
            torch.save(tensors, file)


def load_ensemble(source: Path | str, output_stride: int = 32) -> Ensemble:
    """Load a checkpoint, a pre-training run's checkpoint, foreign weights or a timm name.

    A plain model is an ensemble with the baseline alone.
    """
    path = Path(source)
    if (path / ENSEMBLE).is_file():
        path = path / ENSEMBLE
    if path.is_file():
        return (_from_file if is_ours(path) else import_ensemble)(path, output_stride)
    if len(path.parts) > 1 or path.suffix in _FILE_ENDINGS:
        cause = f"holds no {ENSEMBLE}" if path.is_dir() else "does not exist"
        raise InputError(
            f"The backbone {path} {cause}. Pass the {ENSEMBLE} that `qd4v pretrain` wrote, "
            "a state dict, or a timm name such as resnet18.a1_in1k."
        )
    return _from_name(str(source), output_stride)


def load_extractor(
    source: Path | str | None,
    spec: Mapping[str, Any] | None = None,
    output_stride: int = 32,
    dilations: Sequence[float] | None = (),
) -> FeatureExtractor:
    """Every member of `source`, or with `spec` of the network that it describes, with random
    weights. `dilations` has a factor for the first members' own stages. None takes the stored ones.
    """
    if spec is None:
        ensemble = load_ensemble(str(source), output_stride)
    else:
        ensemble = Ensemble.blank(Spec.from_dict(spec), output_stride)
    factors = ensemble.spec.dilations if dilations is None else dilations
    for branch, factor in zip(ensemble.branches, factors, strict=False):
        dilate(branch, factor)
    return BranchedExtractor(ensemble)


def absolute_backbone(source: Path | str) -> str:
    """What a run records, so as to load the same backbone from any folder. A name stays a name.

    A link to a file is not followed: its name and the config beside it say what the file is.
    """
    path = Path(source)
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    return str(path.resolve() if path.exists() else source)


def from_timm(model: Any) -> Ensemble:
    """Split a timm model that was built by name, keeping its weights and preprocessing."""
    known = model.pretrained_cfg
    preprocessing = Preprocessing.from_timm(known)
    origin = ".".join(filter(None, (known["architecture"], known.get("tag"))))
    return Ensemble(Spec(known["architecture"], model.num_classes, 0, preprocessing, origin), model)


def _from_file(path: Path, output_stride: int) -> Ensemble:
    tensors, header = read_tensors(path, "ensemble")
    with rebuilding(path, "network"):
        ensemble = Ensemble.blank(Spec.from_dict(header["spec"]), output_stride)
    load_strictly(ensemble, tensors, path)
    return ensemble


def _from_name(name: str, output_stride: int) -> Ensemble:
    if timm.is_model(name):
        family_of(name)
    known = supported_names(pretrained=True)
    if name not in known and name not in {entry.partition(".")[0] for entry in known}:
        raise InputError(
            f"The backbone '{name}' is neither a file nor a pre-trained timm ResNet or ConvNeXt."
            f"{did_you_mean(name, known)} Pass a name such as resnet18.a1_in1k, "
            f"or the {ENSEMBLE} that `qd4v pretrain` wrote."
        )
    try:
        model = family_of(name).create(name, output_stride, pretrained=True)
    except Exception as error:  # the hub's client raises types of its own, and of its HTTP library
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"The weights of '{name}' are not cached and could not be downloaded ({cause}). "
            f"Connect to the network, or pass a local {ENSEMBLE} or state dict as --backbone."
        ) from None
    return from_timm(model)
