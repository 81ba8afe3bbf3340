"""Reads a model as timm or transformers saves one: a config beside its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import yaml
from huggingface_hub.repocard import metadata_load

from qd4v_core.errors import InputError
from qd4v_core.models import hub
from qd4v_core.models.ensemble import Ensemble, Preprocessing, Spec, blank_model
from qd4v_core.models.families import Tensors, family_of
from qd4v_core.models.foreign import read_tensors_of
from qd4v_core.models.licences import licence_named
from qd4v_core.models.namings import from_dino, renamed
from qd4v_core.storage.tensor_files import describe_faults, find_faults

Config = Mapping[str, Any]
Find = Callable[[str], Path | None]  # gives a file of the model by its name, if there is one

_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large", 1536: "giant"}
_SAM2_SIZES = {(96, 12): "tiny", (96, 16): "small", (112, 24): "base_plus", (144, 48): "large"}


class _AsTimm(NamedTuple):
    """How to build a model of transformers in timm, and to give its tensors timm's names."""

    architecture: str
    arguments: dict[str, Any]
    rename: Callable[[Tensors], Tensors]
    antialias: bool = True


def in_folder(folder: Path) -> Find:
    return lambda name: folder / name if (folder / name).is_file() else None


def read_repository(origin: str, find: Find, output_stride: int) -> Ensemble:
    """Its config is read first, so a model that cannot be used is not downloaded."""
    config = _read_json(find(hub.CONFIG))
    if not {"architecture", "model_type"} & config.keys():
        raise InputError(
            f"'{origin}' has no {hub.CONFIG} of timm or transformers. Pass a timm name such as "
            "resnet18.a1_in1k."
        )
    rename: Callable[[Tensors], Tensors]
    try:
        if "architecture" in config:
            spec, rename = _of_timm(origin, config), dict
        else:
            spec, rename = _of_transformers(origin, config, find)
        model = blank_model(spec, output_stride)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"The {hub.CONFIG} of '{origin}' describes no model that timm can build "
            f"({type(error).__name__}: {error}). Download or save the model again."
        ) from None
    path = next(filter(None, map(find, hub.WEIGHTS)), None)
    if path is None:
        raise InputError(
            f"'{origin}' has no {' or '.join(hub.WEIGHTS)}. Pass a model whose weights are in one "
            "such file."
        )
    load_into(model, rename(read_tensors_of(path)), path, spec)
    return Ensemble(replace(spec, licence=spec.licence or _licence_on(find(hub.CARD))), model)


def load_into(model: Any, tensors: Tensors, path: Path, spec: Spec) -> None:
    """All that the model has. A classifier that it lacks is left out."""
    wanted = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}
    named = model.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{x}." for x in ([named] if isinstance(named, str) else named))
    computed = {name for name, _ in model.named_buffers()} - wanted.keys()
    given = {
        name: x
        for name, x in tensors.items()
        if name in wanted or (x.is_floating_point() and not name.startswith(heads))
        if name not in computed
    }
    if spec.architecture.startswith("sam2_"):  # timm adds a norm for a classifier that SAM 2 lacks
        given = {**{k: x for k, x in wanted.items() if k.startswith("head.")}, **given}
    if faults := find_faults(wanted, given):
        raise InputError(
            f"{path} does not hold the weights of {spec.architecture}: {describe_faults(faults)}. "
            "Pass a whole state dict of that model."
        )
    model.load_state_dict(given, strict=False)


def _read_json(path: Path | None) -> Config:
    try:
        found = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). Download or save it again.") from None
    return found if isinstance(found, dict) else {}


def _licence_on(card: Path | None) -> str | None:
    try:
        stated = (card and metadata_load(card)) or {}
    except (ValueError, yaml.YAMLError):
        return None
    return licence_named(stated.get("license_name") or stated.get("license"))


def _of_timm(origin: str, config: Config) -> Spec:
    """Early configs have timm's `pretrained_cfg` at their top."""
    architecture = config["architecture"]
    family = family_of(architecture)
    usual = timm.get_pretrained_cfg(architecture).to_dict()
    own = config.get("pretrained_cfg", config)
    known = {**usual, "test_input_size": None, **own}
    if known["input_size"][0] != 3:
        raise InputError(
            f"'{origin}' reads {known['input_size'][0]} channels, and not RGB. Pass another "
            "--backbone."
        )
    classes = config.get("num_classes", known["num_classes"]) if family.can_branch else 0
    arguments = dict(config.get("model_args") or {})
    arguments.pop("num_classes", None)
    if config.get("global_pool"):
        arguments.setdefault("global_pool", config["global_pool"])
    if known["fixed_input_size"]:
        arguments.setdefault("img_size", _img_size(known))
    preprocessing = Preprocessing.from_timm(known)
    licence = licence_named(own.get("license"))
    return Spec(
        architecture, classes, 0, preprocessing, origin, arguments=arguments, licence=licence
    )


def _img_size(known: Config) -> int | list[int]:
    _, height, width = known["input_size"]
    return height if height == width else [height, width]


def _of_transformers(
    origin: str, config: Config, find: Find
) -> tuple[Spec, Callable[[Tensors], Tensors]]:
    kind = config["model_type"]
    if kind not in _KINDS:
        raise InputError(
            f"'{origin}' is a model of the type '{kind}' for transformers, of which only DINOv2 "
            "and SAM 2 are read. timm has most such backbones: pass its name for this one, as "
            "resnet50.tv_in1k or vit_small_patch16_dinov3.lvd1689m."
        )
    found = _KINDS[kind](config)
    known = timm.get_pretrained_cfg(found.architecture).to_dict()
    stated = _read_json(find(hub.PREPROCESSOR))
    known.update({x: stated[f"image_{x}"] for x in ("mean", "std") if stated.get(f"image_{x}")})
    preprocessing = Preprocessing.from_timm(known)
    spec = Spec(found.architecture, 0, 0, preprocessing, origin, arguments=found.arguments)
    return replace(spec, antialias=found.antialias), found.rename


def _dinov2(config: Config) -> _AsTimm:
    registers = config["model_type"] == "dinov2_with_registers"
    arguments = {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
    }
    size = "giant"
    if not config.get("use_swiglu_ffn"):
        size = _DINOV2_SIZES.get(min(config["hidden_size"], 1024), "small")
        arguments["mlp_ratio"] = config["mlp_ratio"]
        if config["hidden_act"] != "gelu":
            raise ValueError(f"its activation is {config['hidden_act']}")
    if registers:
        arguments["reg_tokens"] = config["num_register_tokens"]
    architecture = f"vit_{size}_patch14_{'reg4_' if registers else ''}dinov2"
    return _AsTimm(architecture, arguments, _rename_dinov2, antialias=registers)


def _rename_dinov2(tensors: Tensors) -> Tensors:
    """To the names of DINOv2's own code first. A fine-tuned model's classifier is left out."""
    rules = {
        r"^dinov2(_with_registers)?\.": "",
        r"^embeddings\.position_embeddings": "pos_embed",
        r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
        r"^embeddings\.": "",
        r"^encoder\.layer\.": "blocks.",
        r"^layernorm\.": "norm.",
        r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
        r"attention\.output\.dense": "attn.proj",
        r"mlp\.weights_in": "mlp.w12",
        r"mlp\.weights_out": "mlp.w3",
    }
    found = {k: x for k, x in renamed(tensors, rules).items() if not k.startswith("classifier.")}
    for name in [name for name in found if ".attention.query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in found for part in parts):
            joined = torch.cat([found.pop(part) for part in parts])
            found[name.replace("attention.attention.query", "attn.qkv")] = joined
    return from_dino(found)


def _sam2(config: Config) -> _AsTimm:
    own = config["vision_config"]["backbone_config"]
    stages = own["blocks_per_stage"]
    arguments = {
        "embed_dim": own["hidden_size"],
        "num_heads": own["num_attention_heads_per_stage"][0],
        "stages": stages,
        "global_att_blocks": own["global_attention_blocks"],
        "global_pos_size": own["window_positional_embedding_background_size"],
        "window_spec": own["window_size_per_stage"],
    }
    size = _SAM2_SIZES.get((own["hidden_size"], sum(stages)), "tiny")
    return _AsTimm(f"sam2_hiera_{size}", arguments, _rename_sam2)


def _rename_sam2(tensors: Tensors) -> Tensors:
    """Only the image encoder's trunk. Its neck, the decoder and the memory are left out."""
    prefix = "vision_encoder.backbone."
    own = {name: x for name, x in tensors.items() if name.startswith(prefix)}
    rules = {f"^{re.escape(prefix)}": "", "layer_norm": "norm", "projection": "proj"}
    return renamed(own, {**rules, r"mlp\.proj_in": "mlp.fc1", r"mlp\.proj_out": "mlp.fc2"})


_KINDS = {"dinov2": _dinov2, "dinov2_with_registers": _dinov2, "sam2": _sam2, "sam2_video": _sam2}
