"""Saves ensembles, and loads them from a checkpoint, from foreign weights or by a name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from qd4v_core.errors import InputError
from qd4v_core.models import hub
from qd4v_core.models.branched import dilate, extractor_of
from qd4v_core.models.convert import export_branch, import_ensemble
from qd4v_core.models.ensemble import Ensemble, Spec, blank_model
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.models.licences import say_licences
from qd4v_core.models.low_rank import factored, merged
from qd4v_core.models.named import load_named, require_name
from qd4v_core.models.repositories import in_folder, read_repository
from qd4v_core.models.sources import Sources, at_scale, combine
from qd4v_core.runs import ENSEMBLE
from qd4v_core.storage.ownership import atomic_path, write_bytes
from qd4v_core.storage.tensor_files import (
    encode_tensors,
    is_ours,
    load_strictly,
    read_tensors,
    rebuilding,
)

Backbone = Path | str | Sequence[Path | str]
_SCALES = (0.1, 4)
_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pkl", ".tar")


def save_ensemble(ensemble: Ensemble, path: Path | str) -> None:
    write_bytes(Path(path), encode_ensemble(ensemble))


def encode_ensemble(ensemble: Ensemble) -> bytes:
    tensors = ensemble.state_dict()
    rank = ensemble.spec.recipe.get("rank")
    header = {"spec": asdict(ensemble.spec), "factored": bool(rank)}
    return encode_tensors("ensemble", factored(tensors, rank) if rank else tensors, header)


def save_branch(ensemble: Ensemble, index: int, path: Path) -> None:
    """As a plain timm state dict, in the format that the file's name asks for."""
    tensors = export_branch(ensemble, index)
    with atomic_path(path) as partial, partial.open("wb") as file:
        if path.suffix == ".safetensors":
            file.write(save(tensors))
        else:
            torch.save(tensors, file)


def load_ensemble(source: Path | str, output_stride: int = 32) -> Ensemble:
    """Load a checkpoint, a pre-training run's checkpoint, foreign weights, a folder that timm or
    transformers saved, or a name of timm's or the Hub's.

    A plain model is an ensemble with the baseline alone.
    """
    path = _require_source(source)
    if path is None:
        ensemble = load_named(str(source), output_stride)
    elif path.is_dir():
        ensemble = read_repository(path.resolve().name, in_folder(path), output_stride)
    elif is_ours(path):
        ensemble = _from_file(path, output_stride)
    else:
        ensemble = import_ensemble(path, output_stride)
    say_licences({ensemble.spec.origin: ensemble.spec.licence})
    return ensemble


def _require_source(source: Path | str) -> Path | None:
    """Its file or its folder, or None for a name."""
    path, name = Path(source), str(source)
    if (path / ENSEMBLE).is_file():
        return path / ENSEMBLE
    if path.is_file() or (path / hub.CONFIG).is_file():
        return path
    is_path = len(path.parts) > 1 and not hub.repository_in(name)
    if is_path or path.suffix in _FILE_ENDINGS:
        cause = f"holds no {ENSEMBLE}" if path.is_dir() else "does not exist"
        raise InputError(
            f"The backbone {path} {cause}. Pass the {ENSEMBLE} that `qd4v pretrain` wrote, "
            "a state dict, or a timm name such as resnet18.a1_in1k. For a model of the Hugging "
            "Face Hub, put hf-hub: before its name."
        )
    require_name(name)
    return None


def load_extractor(
    source: Backbone | None,
    spec: Mapping[str, Any] | None = None,
    output_stride: int = 32,
    dilations: Sequence[float] | None = (),
    detail: str | None = None,
    context: bool = False,
) -> FeatureExtractor:
    """Every member of `source`, or with `spec` of the networks that it describes, with random
    weights. `dilations` has a factor for the first members' own stages. None takes the stored ones.
    `detail` and `context` are what members lend each other, as in `Sources`.
    """
    sources: Sources | None = None
    if spec is not None:
        sources = Sources.from_dict(spec) if "networks" in spec else None
        specs = sources.networks if sources else [Spec.from_dict(spec)]
        ensembles = [Ensemble(own, blank_model(own, output_stride)) for own in specs]
    else:
        uses = parse_sources(source)
        names = list(dict.fromkeys([*(name for name, _ in uses), *filter(None, [detail])]))
        for name in names:  # before any is downloaded
            _require_source(name)
        ensembles = [load_ensemble(name, output_stride) for name in names]
        if detail and not ensembles[names.index(detail)].pyramid:
            raise InputError(f"{detail} has no fine maps, so no detail to lend. Name a ResNet.")
        if detail or uses != [(names[0], 1)]:
            used = tuple((names.index(name), scale) for name, scale in uses)
            lender = names.index(detail) if detail else None
            sources = Sources(tuple(own.spec for own in ensembles), used, lender, context)
    for ensemble in ensembles:
        factors = ensemble.spec.dilations if dilations is None else dilations
        for branch, factor in zip(ensemble.branches, factors, strict=False):
            dilate(branch, factor)
    networks = [extractor_of(ensemble) for ensemble in ensembles]
    return networks[0] if sources is None else combine(sources, networks)


def listed(backbone: Backbone | None) -> list[str]:
    each = backbone if isinstance(backbone, list | tuple) else [backbone]
    return [str(x) for x in each if x is not None]


def parse_sources(backbone: Backbone | None) -> list[tuple[str, float]]:
    """Each name or path, with the scale after its ``@``. A path that exists is taken whole."""
    found: list[tuple[str, float]] = []
    for text in listed(backbone):
        name, at, written = text.rpartition("@")
        if not at or Path(text).exists() or "/" in written:
            name, written = text, "1"
        try:
            scale = float(written)
        except ValueError:
            scale = math.nan
        if not (name and _SCALES[0] <= scale <= _SCALES[1]):
            raise InputError(
                f"The backbone '{text}' is not a name or a file, with perhaps @ and a scale from "
                f"{_SCALES[0]} to {_SCALES[1]}. Write it as in resnet18.a1_in1k@1.5."
            )
        scale = round(scale, 3)
        if (absolute_backbone(name), scale) in [(absolute_backbone(x), y) for x, y in found]:
            raise InputError(f"The backbone '{text}' is named twice. Give one another scale.")
        found.append((name, scale))
    if not found:
        raise InputError("The list of backbones is empty. Name one, such as resnet18.a1_in1k.")
    return found


def files_of_sources(backbone: Backbone | None) -> list[str]:
    return [name for name, _ in parse_sources(backbone)] if backbone else []


def absolute_sources(backbone: Backbone) -> Any:
    """`absolute_backbone` of each, with its scale. One source stays a text, and a list a list."""
    uses = parse_sources(backbone)
    texts = [at_scale(absolute_backbone(name), scale) for name, scale in uses]
    return texts if isinstance(backbone, list | tuple) else texts[0]


def absolute_backbone(source: Path | str) -> str:
    """What a run records, so as to load the same backbone from any folder. A name stays a name.

    A link to a file is not followed: its name and the config beside it say what the file is.
    """
    path = Path(source)
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    return str(path.resolve() if path.exists() else source)


def _from_file(path: Path, output_stride: int) -> Ensemble:
    tensors, header = read_tensors(path, "ensemble")
    with rebuilding(path, "network"):
        spec = Spec.from_dict(header["spec"])
        ensemble = Ensemble(spec, blank_model(spec, output_stride))
        if header.get("factored"):
            tensors = merged(tensors, spec.num_members)
    load_strictly(ensemble, tensors, path)
    return ensemble
