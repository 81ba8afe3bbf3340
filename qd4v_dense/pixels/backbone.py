"""An extractor as a segmenter's backbone: the maps that each branch's head is given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

from qd4v_core.devices import allows_int8, choose_dtype, has_bfloat16
from qd4v_core.errors import InputError, require
from qd4v_core.models.ensemble import DILATIONS, branch_names
from qd4v_core.models.features import (
    DEEPEST,
    Compute,
    ExtractorHost,
    FeatureExtractor,
    Level,
    member_choices,
)
from qd4v_core.models.loading import load_extractor
from qd4v_core.settings import checked, setting, validated

IMAGE = Level("the input", 3, 1)
Branches = str | int | Sequence[str | int]
_AS_GIVEN = ("source", "branches", "twice", "spec")  # these are checked against the network


@dataclass(frozen=True)
class BackboneSettings:
    """docs/segmentation.md explains each. With a `spec`, the network is built from that, and its
    weights are left to be loaded.
    """

    source: str | Sequence[str] | None = None
    branches: Branches = "all"
    output_stride: Literal[8, 16, 32] = 16
    frozen_stages: int = setting(DEEPEST, ge=-1, le=DEEPEST)
    norm_eval: bool = True
    amp: bool | Literal["auto"] = False
    int8: bool = False
    spec: Mapping[str, Any] | None = None
    dilations: Sequence[float] | None = None
    detail: bool | str = False
    context: bool = False
    twice: Branches = ()

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> BackboneSettings:
        key = "model.backbone."
        given = {k: x for k, x in section.items() if k not in ("type", "pretrained")}
        start = given.pop("init_cfg", None)
        require(start is None, key + "init_cfg", start, "None: `source` names the weights")
        checked(key + "dilations", given.get("dilations") or [], list[float], choices=DILATIONS)
        as_given = {x: given.pop(x) for x in _AS_GIVEN if x in given}
        return replace(validated(cls, given, key), **as_given)

    @property
    def has_twins(self) -> bool:
        return self.twice not in (None, (), [])

    @property
    def lender(self) -> str | None:
        """The network that gives the ViTs their detail, if one is named."""
        return self.detail if isinstance(self.detail, str) else None


KEYS = ("type", "pretrained", "init_cfg", *(field.name for field in fields(BackboneSettings)))


class Backbone(ExtractorHost):
    """Each branch has four maps. With `detail`, any borrowed maps and the image follow them.

    The source's branches that are named in `twice` come again after its other members, for a
    second kind of head, and `again` says which those are. `chosen` has the branches' positions
    among all these.
    """

    def __init__(self, settings: BackboneSettings) -> None:
        super().__init__()
        if settings.spec is None and settings.source is None:
            raise InputError("No backbone is named. Pass --backbone, or set model.backbone.source.")
        whole = load_extractor(
            settings.source,
            settings.spec,
            settings.output_stride,
            settings.dilations,
            settings.lender,
            settings.context,
        )
        *members, baseline = range(len(whole.names))
        twice = _choose("twice", settings.twice, baseline + 1) if settings.has_twins else []
        offered = [*members, *twice, baseline]
        self.chosen = _choose("branches", settings.branches, len(offered))
        self.again = [len(members) <= i < len(offered) - 1 for i in self.chosen]
        distinct = sorted({offered[i] for i in self.chosen})
        self._members = [distinct.index(offered[i]) for i in self.chosen]
        extractor = whole.select(distinct)
        extractor.int8 = settings.int8 and bool(settings.amp) and allows_int8()
        trainable = extractor.deeper_than(settings.frozen_stages)
        self.host(extractor.train_only(trainable, settings.norm_eval))
        self.branch_names = [branch_names(len(offered) - 1)[i] for i in self.chosen]
        self.settings = settings
        self.detail = bool(settings.detail)
        self.amp = settings.amp

    @property
    def fine_tuned(self) -> bool:
        return self.settings.frozen_stages < DEEPEST

    @property
    def sources(self) -> list[str]:
        """For a user: the backbone that each branch is, or is a branch of."""
        pairs = zip(self._members, self.again, strict=True)
        return [self.extractor.sources[i] + (" (decoder)" if again else "") for i, again in pairs]

    @property
    def levels(self) -> list[list[Level]]:
        """Of the maps that `pyramids` gives."""
        return [
            [*_four(member.levels), *((*member.borrowed, IMAGE) if self.detail else ())]
            for member in (self.extractor.feature_info[i] for i in self._members)
        ]

    def pyramids(
        self,
        inputs: Tensor,
        branches: Iterable[int] | None = None,
        compute: Compute = FeatureExtractor.compute,
    ) -> dict[int, list[Tensor]]:
        """From normalised images to the maps of each branch. What they share runs once."""
        extractor, levels = self.extractor, self.levels
        asked = list(range(len(levels)) if branches is None else branches)
        wanted = {level.name for i in asked for level in levels[i]} - {IMAGE.name}
        known = extractor.prepare(inputs, extractor.normalisation)
        maps = compute(extractor, known, wanted, self.dtype_on(inputs.device))
        return {i: [maps.get(level.name, inputs) for level in levels[i]] for i in asked}

    def dtype_on(self, device: torch.device) -> torch.dtype:
        if not (has_bfloat16(device) if self.amp == "auto" else self.amp):
            return torch.float32
        return choose_dtype("mixed" if device.type == "cuda" else "bfloat16", device)


def _four(levels: Sequence[Level]) -> list[Level]:
    """Configs number a backbone's maps from 0 to 3. A member with fewer repeats its finest."""
    return [*[levels[0]] * 3, *levels][-4:]


def _choose(key: str, branches: Branches, count: int) -> list[int]:
    choices = member_choices(count)
    asked: list[Any] = list(branches) if isinstance(branches, list | tuple) else [branches]
    known = bool(asked) and all(isinstance(x, str | int) and x in choices for x in asked)
    require(known, f"model.backbone.{key}", branches, f"among {list(choices)} for this backbone")
    return sorted({index for name in asked for index in choices[name]})
