"""Makes an ensemble of foreign weights, and a plain timm model of one of its branches."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from qd4v_core.errors import InputError
from qd4v_core.models import hub
from qd4v_core.models.ensemble import Branch, Ensemble, Preprocessing, Spec, blank_model
from qd4v_core.models.families import OTHERS, Family, Tensors, family_of
from qd4v_core.models.foreign import Network, choose_network, read_networks
from qd4v_core.models.licences import licence_named
from qd4v_core.models.namings import Naming
from qd4v_core.models.repositories import in_folder, load_into, read_repository
from qd4v_core.progress import log, progress
from qd4v_core.storage.tensor_files import describe_faults, find_faults

# torchvision's, which MoCo and the paper's program use too.
_USUAL = Preprocessing(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, 224, 0.875, "bilinear")


def import_ensemble(
    path: Path, output_stride: int = 32, architecture: str | None = None, part: str | None = None
) -> Ensemble:
    if architecture is None and (folder := _repository_of(path)):
        return read_repository(_names_of(path)[0].name, in_folder(folder), output_stride)
    if architecture is not None and not family_of(architecture).can_branch:
        return _build_undivided(path, output_stride, architecture, part)
    network = choose_network(read_networks(path), path, part)
    if network.maybe_caffe and architecture is None:
        raise InputError(
            f"{path} holds a Detectron2 model. Its backbone is most likely a Caffe-style ResNet, "
            "which no timm model computes, and the file does not say. If its config has "
            "STRIDE_IN_1X1: False and RGB input, read it with `qd4v convert FILE --architecture "
            "NAME`. If not, pass a timm name such as resnet50.tv2_in1k."
        )
    ensemble = _build(network, path, output_stride, architecture)
    spec = ensemble.spec
    head = f"{spec.num_classes} classes" if spec.num_classes else "no classifier"
    under = f" under {network.prefix!r}" if network.prefix else ""
    log.info(
        f"Read {path}{under} as {spec.architecture}, with "
        f"{'a projector' if spec.projector else head} and "
        f"{spec.num_members} members. It gets RGB at {spec.preprocessing.size} px, "
        f"mean {spec.preprocessing.mean} and std {spec.preprocessing.std}."
    )
    return ensemble


def import_momentum_encoder(path: Path, like: Spec) -> Branch | None:
    """The branch of a MoCo checkpoint's momentum encoder, if the file has kept it."""
    found = [network for network in read_networks(path) if "encoder_k." in network.prefix]
    if not found:
        return None
    ensemble = _build(found[0], path, 32, like.architecture)
    ensemble.branch(0, like.branch_stage)
    return ensemble.baseline if ensemble.spec.projector == like.projector else None


def export_branch(ensemble: Ensemble, index: int) -> dict[str, Tensor]:
    """The state dict of ``timm.create_model(architecture, num_classes=num_classes)``."""
    model = blank_model(ensemble.spec)
    shell = Ensemble(replace(ensemble.spec, num_members=0), model)  # shares the model's modules
    shell.trunk.load_state_dict(ensemble.trunk.state_dict())
    shell.baseline.load_state_dict(ensemble.branches[index].state_dict())
    return dict(model.state_dict())


def _build(network: Network, path: Path, output_stride: int, architecture: str | None) -> Ensemble:
    body, head = _separate(network.branches[-1], network.family)
    name, preprocessing = _stated(path, architecture) or (_recognise(body, network.family), None)
    if preprocessing is None:
        preprocessing = _USUAL
        if network.bare and _shapes_of(body) == _shapes(name):
            preprocessing = _of_candidates(path, [name] if architecture else _alike(name, body))
    num_classes, projector = _head_shape(head, contrastive="encoder_" in network.prefix)
    if head and not (num_classes or projector):
        log.warning(f"{path}: its head is of an unknown kind, and is left out.")
    spec = Spec(name, num_classes, 0, preprocessing, _names_of(path)[0].name, projector=projector)
    spec = replace(spec, licence=_licence_of(path, architecture))

    def fill(module: nn.Module, tensors: Tensors, without: tuple[str, ...] = ()) -> None:
        wanted = _weights(module, without)
        if faults := find_faults(wanted, tensors):
            raise InputError(
                f"{path} does not hold the weights of {name}: {describe_faults(faults)}. "
                "Pass a whole state dict of a model that timm has, and name it if need be "
                "with `qd4v convert FILE --architecture NAME`."
            )
        module.load_state_dict(tensors, strict=False)

    def single(tensors: Tensors) -> Ensemble:
        body, head = _separate(tensors, network.family)
        model = blank_model(spec, output_stride)
        fill(model, body, without=(f"{family_of(name).classifier}.",))
        ensemble = Ensemble(spec, model)
        if num_classes or projector:
            fill(ensemble.baseline.classifier, head)
        return ensemble

    ensemble = single(network.branches[-1])
    ensemble.branch(len(network.branches) - 1)
    for member, tensors in zip(ensemble.members, network.branches, strict=False):
        member.load_state_dict(single(tensors).baseline.state_dict())
    return ensemble


def _repository_of(path: Path) -> Path | None:
    """The folder, if the file has a config beside it and is of no family that can be split."""
    for name in _names_of(path):
        if name.name in hub.WEIGHTS:
            with suppress(OSError, ValueError, TypeError, AttributeError):
                config = json.loads(name.with_name(hub.CONFIG).read_bytes())
                stated = config.get("architecture")
                if not family_of(stated).can_branch if stated else "model_type" in config:
                    return name.parent
    return None


def _build_undivided(
    path: Path, output_stride: int, architecture: str, part: str | None
) -> Ensemble:
    """Such a file has timm's own names, perhaps under a prefix."""
    name, preprocessing = _stated(path, architecture) or (architecture, None)
    known = timm.get_pretrained_cfg(architecture).to_dict()
    if preprocessing is None:
        agreed = _of_candidates(path, [name])
        preprocessing = replace(Preprocessing.from_timm(known), mean=agreed.mean, std=agreed.std)
    arguments = OTHERS.arguments_for({**known, "architecture": name})
    spec = Spec(name, 0, 0, preprocessing, _names_of(path)[0].name, arguments=arguments)
    model = blank_model(spec, output_stride)
    longest = max(_weights(model), key=len)  # which is the end of no other name
    network = choose_network(read_networks(path, [Naming(OTHERS, longest)]), path, part)
    load_into(model, network.branches[-1], path, spec)
    log.info(f"Read {path} as {name}, with mean {preprocessing.mean} and std {preprocessing.std}.")
    return Ensemble(replace(spec, licence=_licence_of(path, architecture)), model)


def _licence_of(path: Path, architecture: str | None) -> str | None:
    """Only timm's full name or its config says so."""
    if architecture and "." in architecture:
        return licence_named(timm.get_pretrained_cfg(architecture).license)
    return licence_named(_config_beside(path).get("pretrained_cfg", {}).get("license"))


def _config_beside(path: Path) -> dict[str, Any]:
    for name in _names_of(path):
        if name.stem in ("model", "pytorch_model"):
            with suppress(OSError, ValueError, TypeError):
                return dict(json.loads(name.with_name(hub.CONFIG).read_bytes()))
    return {}


def _separate(tensors: Tensors, family: Family) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    start = f"{family.classifier}."
    body = {name: t for name, t in tensors.items() if not name.startswith(start)}
    return body, {name.removeprefix(start): t for name, t in tensors.items() if name not in body}


def _head_shape(head: Tensors, contrastive: bool) -> tuple[int, tuple[int, ...]]:
    """The number of classes, and the projector's widths."""
    widths = {name: len(tensor) for name, tensor in head.items() if tensor.ndim == 2}
    if set(widths) == {"weight"}:
        return (0, (widths["weight"],)) if contrastive else (widths["weight"], ())
    if set(widths) == {"0.weight", "2.weight"}:
        return 0, (widths["0.weight"], widths["2.weight"])
    return 0, ()


def _stated(path: Path, architecture: str | None) -> tuple[str, Preprocessing | None] | None:
    """What the user says the file is, or else the ``config.json`` that timm saves beside it."""
    if architecture is not None:
        family_of(architecture)
        name, _, tag = architecture.partition(".")
        if tag and architecture not in timm.list_pretrained(f"{name}.*"):
            raise InputError(f"timm knows no '{architecture}'. Pass --architecture {name}.")
        known = timm.get_pretrained_cfg(architecture).to_dict() if tag else None
        return name, None if known is None else Preprocessing.from_timm(known)
    with suppress(ValueError, KeyError, TypeError):
        config = _config_beside(path)
        return str(config["architecture"]), Preprocessing.from_timm(config["pretrained_cfg"])
    return None


def _alike(name: str, body: Tensors) -> list[str]:
    """`name`, and other architectures of the same shapes whose weights expect other inputs."""
    own = _normalisations(name).keys()
    others = (x for x in family_of(name).candidates(body) if _normalisations(x).keys() - own)
    return [name, *(x for x in others if _shapes(x) == _shapes(name))]


def _normalisations(architecture: str) -> dict[tuple[tuple[float, ...], ...], str]:
    """Each mean and standard deviation of timm's weights for it, and one name that has them."""
    found: dict[tuple[tuple[float, ...], ...], str] = {}
    for name in timm.list_pretrained(f"{architecture}.*"):
        steps = Preprocessing.from_timm(timm.get_pretrained_cfg(name).to_dict())
        found.setdefault((steps.mean, steps.std), name)
    return found


def _of_candidates(path: Path, architectures: list[str]) -> Preprocessing:
    """A state dict does not say how images were normalised, so its candidates have to agree."""
    found: dict[tuple[tuple[float, ...], ...], str] = {}
    for architecture in reversed(architectures):
        found.update(_normalisations(architecture))
    if len(found) > 1:
        lines = (
            f"  --architecture {name} for mean {mean} and std {std}"
            for (mean, std), name in sorted(found.items())
        )
        raise InputError(
            f"{path} does not say how its images were normalised, and published weights of its "
            f"shapes differ in that. Run `qd4v convert {path} --out ensemble.safetensors` with "
            "timm's full name for these weights, or for those that they were trained from, and "
            "pass the result as --backbone. For example:\n" + "\n".join(lines)
        )
    mean, std = next(iter(found), (_USUAL.mean, _USUAL.std))
    return replace(_USUAL, mean=mean, std=std)


def _names_of(path: Path) -> list[Path]:
    """The path, and each link that it leads through.

    The hub's cache keeps a file as ``blobs/<hash>``, with a link that has its name and its config
    in ``snapshots/<revision>/``. Early runs recorded the blob's path, so that finds the link too.
    """
    names = [path]
    if path.parent.name == "blobs":
        links = sorted(path.parent.parent.glob("snapshots/*/*"))
        names[:0] = [link for link in links if link.exists() and link.samefile(path)]
    while names[-1].is_symlink():
        names.append(names[-1].parent / names[-1].readlink())
    return names


def _recognise(body: Tensors, family: Family) -> str:
    """The architecture that fits, or else comes nearest.

    Variants that add no tensor, such as anti-aliasing, cannot be told from the plain model, which
    has the shorter name and so comes first.
    """
    shapes = _shapes_of(body)
    distances = {}
    for name in progress(family.candidates(body), "Recognising"):
        distances[name] = len(shapes ^ _shapes(name))
        if not distances[name]:
            break
    return min(distances, key=distances.__getitem__)


@cache
def _shapes(architecture: str) -> frozenset[tuple[str, tuple[int, ...]]]:
    with torch.device("meta"):
        model = timm.create_model(architecture, num_classes=0)
    return _shapes_of(_weights(model))


def _shapes_of(tensors: Tensors) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((name, tuple(tensor.shape)) for name, tensor in tensors.items())


def _weights(module: nn.Module, without: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """Batch norm's counter is left out: old files lack it, and nothing reads it."""
    state = module.state_dict().items()
    return {name: t for name, t in state if t.is_floating_point() and not name.startswith(without)}
