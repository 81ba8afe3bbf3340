"""An ensemble as an mmsegmentation backbone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from qd4v_core.devices import choose_dtype, has_bfloat16
from qd4v_core.errors import InputError, require
from qd4v_core.models.ensemble import DILATIONS
from qd4v_core.models.features import (
    DEEPEST,
    ExtractorHost,
    FeatureExtractor,
    Level,
    member_choices,
)
from qd4v_core.models.loading import load_extractor
from qd4v_core.settings import checked
from qd4v_dense.seg.stock_inputs import require_own_normalisation

T = TypeVar("T")
IMAGE = Level("the input", 3, 1)
Outputs = str | int | Sequence[str | int]


@MODELS.register_module()
class QDBackbone(ExtractorHost, BaseModule):
    """With one branch it gives the four maps of a stock ResNet. `QDSegmentor` reads several.

    Args:
        source: An ensemble's checkpoint, a foreign state dict, or a timm name, with perhaps
            ``@`` and a scale. Or a list of those, whose branches are all members.
        branches, outputs: Two names for ``'all'`` (the members, then the baseline), ``'members'``,
            ``'baseline'``, a member's index, or a list of those.
        output_stride: 32, or 16 or 8 by dilation.
        dilations: A factor for the dilation in each branch's own stages. Below 1 it sees finer
            detail, and above 1 more context. Branches beyond the list keep theirs. Left out, the
            ensemble's own.
        frozen_stages: As in mmsegmentation's ResNet: 4 freezes everything, 0 the stem, -1 nothing.
        norm_eval: Keep the batch-norm statistics of the stages that train.
        amp: Compute in half precision: always, never, or (``'auto'``) where the hardware has
            bfloat16. The maps are float32 either way.
        spec: Describes the network, so that it can be built without `source`. That is then read
            only by `init_weights`.
        detail: Give more maps after the four: for a ViT the two finest levels of a convolutional
            source, and last the image. True takes the first such source among `source`, if there
            is one, and a name or a file takes that one.
        context: With `detail`, also give each convolutional source the first ViT's last level.
        pretrained: Ignored. A stock config's ``model.pretrained`` names its own ResNet's weights.
    """

    def __init__(
        self,
        source: str | Sequence[str] | None = None,
        outputs: Outputs = "all",
        output_stride: int = 16,
        frozen_stages: int = 4,
        norm_eval: bool = True,
        amp: bool | str = False,
        spec: Mapping[str, Any] | None = None,
        pretrained: str | None = None,
        init_cfg: None = None,
        dilations: Sequence[float] | None = None,
        branches: Outputs | None = None,
        detail: bool | str = False,
        context: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        if others:
            raise InputError(
                f"QDBackbone has no setting {', '.join(others)}. If it replaces a config's own "
                "backbone, add _delete_=True to it."
            )
        key = "model.backbone."
        output_stride = checked(key + "output_stride", output_stride, Literal[8, 16, 32])
        frozen_stages = checked(key + "frozen_stages", frozen_stages, int, ge=-1, le=DEEPEST)
        norm_eval = checked(key + "norm_eval", norm_eval, bool)
        amp = checked(key + "amp", amp, bool | Literal["auto"])
        checked(key + "dilations", dilations or [], list[float], choices=DILATIONS)
        require(init_cfg is None, key + "init_cfg", init_cfg, "None: `source` names the weights")
        if spec is None and source is None:
            raise InputError("No backbone is named. Pass --backbone, or set model.backbone.source.")
        self.detail = checked(key + "detail", detail, bool | str)
        lender = detail if isinstance(detail, str) else None
        self._lending = (lender, checked(key + "context", context, bool))
        whole = load_extractor(source, spec, output_stride, dilations, *self._lending)
        self.chosen = _choose(outputs if branches is None else branches, whole)
        extractor = whole.select(self.chosen)
        self.host(extractor.train_only(extractor.deeper_than(frozen_stages), norm_eval))
        self._source = source
        self._unread = source if spec is not None else None
        self.amp, self.frozen_stages = amp, frozen_stages

    @property
    def fine_tuned(self) -> bool:
        return self.frozen_stages < DEEPEST

    @property
    def levels(self) -> list[list[Level]]:
        """Of the maps that `pyramids` gives."""
        return [
            [*_four(member.levels), *((*member.borrowed, IMAGE) if self.detail else ())]
            for member in self.extractor.feature_info
        ]

    def init_weights(self) -> None:
        require_own_normalisation(self._source, self.extractor.normalisation)
        if self._unread is not None:
            self.extractor.copy_weights(load_extractor(self._unread, None, 32, (), *self._lending))
            self._unread = None

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        if len(self.chosen) > 1:
            raise InputError(
                f"QDBackbone has {len(self.chosen)} branches, and a stock segmentor reads one. "
                "Set model.backbone.branches to a member's index, or model.type to 'QDSegmentor'."
            )
        return tuple(self.pyramids(inputs)[0])

    def pyramids(
        self, inputs: Tensor, outputs: Iterable[int] | None = None
    ) -> dict[int, list[Tensor]]:
        """The maps of each branch, by its position. What they share runs once."""
        extractor, levels = self.extractor, self.levels
        asked = list(range(len(levels)) if outputs is None else outputs)
        wanted = {level.name for i in asked for level in levels[i]} - {IMAGE.name}
        known = extractor.prepare(inputs, extractor.normalisation)
        maps = self.maps_of(known, wanted, self.dtype_on(inputs.device))
        return {i: [maps.get(level.name, inputs) for level in levels[i]] for i in asked}

    def dtype_on(self, device: torch.device) -> torch.dtype:
        if not (has_bfloat16(device) if self.amp == "auto" else self.amp):
            return torch.float32
        return choose_dtype("mixed" if device.type == "cuda" else "bfloat16", device)


def _four(levels: Sequence[T]) -> list[T]:
    """Configs number a backbone's maps from 0 to 3. A member with fewer repeats its finest."""
    return [*[levels[0]] * 3, *levels][-4:]


def _choose(outputs: Outputs, extractor: FeatureExtractor) -> list[int]:
    choices = member_choices(extractor)
    asked: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    known = bool(asked) and all(isinstance(x, str | int) and x in choices for x in asked)
    require(
        known,
        "model.backbone.branches (or outputs)",
        outputs,
        f"among {list(choices)} for this backbone",
    )
    return sorted({index for name in asked for index in choices[name]})
