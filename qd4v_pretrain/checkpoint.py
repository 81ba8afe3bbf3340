"""Saves ensembles, and loads them from a file or by a timm name."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import timm
from timm.models.resnet import ResNet

from qd4v_pretrain.architectures import require_supported
from qd4v_pretrain.errors import InputError, did_you_mean
from qd4v_pretrain.network import Ensemble, Preprocessing, Spec
from qd4v_pretrain.runs import ENSEMBLE
from qd4v_pretrain.tensor_files import damaged, load_strictly, read_tensors, write_tensors

_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pkl", ".tar")


def save_ensemble(ensemble: Ensemble, path: Path | str) -> None:
    write_tensors(Path(path), "ensemble", ensemble.state_dict(), {"spec": asdict(ensemble.spec)})


def load_ensemble(source: Path | str, output_stride: int = 32) -> Ensemble:
    """Load a checkpoint, a pre-training run's checkpoint, or a timm model by name.

    A timm model is an ensemble with the baseline alone.
    """
    path = Path(source)
    if (path / ENSEMBLE).is_file():
        path = path / ENSEMBLE
    if path.is_file():
        return _from_file(path, output_stride)
    if len(path.parts) > 1 or path.suffix in _FILE_ENDINGS:
        cause = f"holds no {ENSEMBLE}" if path.is_dir() else "does not exist"
        raise InputError(
            f"The backbone {path} {cause}. Pass the {ENSEMBLE} that `qd4v pretrain` wrote, "
            "or a timm name such as resnet18.a1_in1k."
        )
    return _from_name(str(source), output_stride)


def from_timm(model: ResNet) -> Ensemble:
    """Split a timm model that was built by name, keeping its weights and preprocessing."""
    known = model.pretrained_cfg
    preprocessing = Preprocessing(
        mean=tuple(known["mean"]),
        std=tuple(known["std"]),
        size=known["input_size"][-1],
        crop_fraction=known["crop_pct"],
        interpolation=known["interpolation"],
    )
    origin = ".".join(filter(None, (known["architecture"], known.get("tag"))))
    return Ensemble(Spec(known["architecture"], model.num_classes, 0, preprocessing, origin), model)


def _from_file(path: Path, output_stride: int) -> Ensemble:
    tensors, header = read_tensors(path, "ensemble")
    try:
        ensemble = Ensemble.blank(Spec.from_dict(header["spec"]), output_stride)
    except (KeyError, TypeError, ValueError, AttributeError, InputError) as error:
        raise damaged(path, f"its header describes no network ({error!r})") from None
    load_strictly(ensemble, tensors, path)
    return ensemble


def _from_name(name: str, output_stride: int) -> Ensemble:
    if timm.is_model(name):
        require_supported(name)
    known = timm.list_models(module="resnet", pretrained=True)
    if name not in known and name not in {entry.partition(".")[0] for entry in known}:
        raise InputError(
            f"The backbone '{name}' is neither a file nor a pre-trained timm ResNet."
            f"{did_you_mean(name, known)} Pass a name such as resnet18.a1_in1k, "
            f"or the {ENSEMBLE} that `qd4v pretrain` wrote."
        )
    try:
        model = timm.create_model(name, pretrained=True, output_stride=output_stride)
    except Exception as error:  # the hub's client raises types of its own, and of its HTTP library
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"The weights of '{name}' are not cached and could not be downloaded ({cause}). "
            f"Connect to the network, or pass a local {ENSEMBLE} as --backbone."
        ) from None
    return from_timm(model)
