"""An ensemble as an mmsegmentation backbone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from qd4v_dense.frozen import Frozen, output_choices
from qd4v_pretrain.checkpoint import load_ensemble
from qd4v_pretrain.devices import has_bfloat16
from qd4v_pretrain.errors import InputError, require
from qd4v_pretrain.network import Ensemble, Spec, output_names


@MODELS.register_module()
class QDBackbone(Frozen, BaseModule):
    """A frozen ensemble. Gives the first three stages' maps, then each chosen output's last map.

    With one output that is the four maps of a stock ResNet, so stock heads can read it. Where the
    ensemble branches before stage 4, the early maps that are not shared are the last output's.

    Args:
        source: An ensemble's checkpoint, a foreign state dict, or a timm name.
        outputs: ``'all'`` (the members, then the baseline), ``'members'``, ``'baseline'``, or one
            member's index.
        output_stride: 32, or 16 or 8 by dilation.
        amp: Compute in bfloat16: always, never, or (``'auto'``) where the hardware has it. The
            maps are float32 either way.
        spec: In place of `source`, the description of a network whose weights are loaded later.
    """

    def __init__(
        self,
        source: str | None = None,
        outputs: str | int = "all",
        output_stride: int = 16,
        amp: bool | str = False,
        spec: Mapping[str, Any] | None = None,
        init_cfg: None = None,
    ) -> None:
        super().__init__()
        key = "model.backbone."
        require(output_stride in (8, 16, 32), key + "output_stride", output_stride, "8, 16 or 32")
        require(init_cfg is None, key + "init_cfg", init_cfg, "None: `source` names the weights")
        require(amp in (True, False, "auto"), key + "amp", amp, "True, False or 'auto'")
        if spec is not None:
            ensemble = Ensemble.blank(Spec.from_dict(spec), output_stride)
        elif source is not None:
            ensemble = load_ensemble(source, output_stride)
        else:
            raise InputError("No backbone is named. Pass --backbone, or set model.backbone.source.")
        self.spec, self.amp = ensemble.spec, amp
        self.channels = ensemble.channels

        chosen = _choose(outputs, ensemble.spec.num_members)
        self.output_names = [output_names(ensemble.spec.num_members)[i] for i in chosen]
        self.trunk = ensemble.trunk
        self.branches = nn.ModuleList(ensemble.outputs[i].stages for i in chosen)
        self.requires_grad_(False)
        self.train(False)

    def init_weights(self) -> None:
        """The weights are loaded already."""

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        amp = has_bfloat16(inputs.device) if self.amp == "auto" else self.amp
        dtype = torch.bfloat16 if amp else torch.float32
        trunk, *branches = self.folded((self.trunk, *self.branches), dtype)
        shared = trunk(inputs.to(dtype=dtype, memory_format=torch.channels_last))
        others = [branch(shared[-1]) for branch in branches[:-1]]
        for stage in branches[-1]:
            shared.append(stage(shared[-1]))
        return tuple(x.float() for x in (*shared[:-1], *others, shared[-1]))


def _choose(outputs: str | int, num_members: int) -> list[int]:
    choices = output_choices(num_members)
    known = isinstance(outputs, str | int) and outputs in choices
    require(known, "model.backbone.outputs", outputs, f"one of {list(choices)} for this backbone")
    return choices[outputs]
