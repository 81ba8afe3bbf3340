"""The one place that knows how a timm model comes apart."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

import timm
from timm.models.resnet import ResNet
from torch import nn

from qd4v_pretrain.errors import InputError


@dataclass(frozen=True)
class Parts:
    """A classifier as ``classifier(pool(stages[-1](...stages[0](stem(x)))))``."""

    stem: nn.Module
    stages: list[nn.Module]
    pool: nn.Module
    classifier: nn.Module
    channels: tuple[int, ...]


def require_supported(name: str) -> None:
    if name.partition(".")[0] not in timm.list_models(module="resnet"):
        raise InputError(
            f"The backbone '{name}' cannot be split: only timm's ResNet family is supported. "
            "Pass one such as resnet18.a1_in1k or resnet50.a1_in1k."
        )


def split(model: ResNet) -> Parts:
    stem = OrderedDict((name, getattr(model, name)) for name in ("conv1", "bn1", "act1", "maxpool"))
    levels = model.feature_info[1:]
    return Parts(
        stem=nn.Sequential(stem),
        stages=[model.get_submodule(level["module"]) for level in levels],
        pool=model.global_pool,
        classifier=model.fc,
        channels=tuple(level["num_chs"] for level in levels),
    )
