"""An ensemble as an mmsegmentation backbone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from qd4v_dense.frozen import Frozen, output_choices
from qd4v_dense.probe.grids import enlarged
from qd4v_pretrain.core.devices import choose_dtype, has_bfloat16
from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.models.ensemble import DILATIONS, Ensemble, Spec, output_names
from qd4v_pretrain.models.loading import load_ensemble

Outputs = str | int | Sequence[str | int]


@MODELS.register_module()
class QDBackbone(Frozen, BaseModule):
    """With one output it gives the four maps of a stock ResNet. `QDSegmentor` reads several.

    Args:
        source: An ensemble's checkpoint, a foreign state dict, or a timm name.
        outputs: ``'all'`` (the members, then the baseline), ``'members'``, ``'baseline'``, a
            member's index, or a list of those.
        output_stride: 32, or 16 or 8 by dilation.
        dilations: A factor for the dilation in each output's own stages. Below 1 it sees finer
            detail, and above 1 more context. Outputs beyond the list keep theirs. Left out, the
            ensemble's own.
        frozen_stages: As in mmsegmentation's ResNet: 4 freezes everything, 0 the stem, -1 nothing.
        norm_eval: Keep the batch-norm statistics of the stages that train.
        amp: Compute in half precision: always, never, or (``'auto'``) where the hardware has
            bfloat16. The maps are float32 either way.
        spec: Describes the network, so that it can be built without `source`. That is then read
            only by `init_weights`.
        pretrained: Ignored. A stock config's ``model.pretrained`` names its own ResNet's weights.
    """

    def __init__(
        self,
        source: str | None = None,
        outputs: Outputs = "all",
        output_stride: int = 16,
        frozen_stages: int = 4,
        norm_eval: bool = True,
        amp: bool | str = False,
        spec: Mapping[str, Any] | None = None,
        pretrained: str | None = None,
        init_cfg: None = None,
        dilations: Sequence[float] | None = None,
        **others: Any,
    ) -> None:
        super().__init__()
        if others:
            raise InputError(
                f"QDBackbone has no setting {', '.join(others)}. If it replaces a config's own "
                "backbone, add _delete_=True to it."
            )
        key = "model.backbone."
        require(output_stride in (8, 16, 32), key + "output_stride", output_stride, "8, 16 or 32")
        require(frozen_stages in range(-1, 5), key + "frozen_stages", frozen_stages, "-1 to 4")
        require(isinstance(norm_eval, bool), key + "norm_eval", norm_eval, "True or False")
        require(init_cfg is None, key + "init_cfg", init_cfg, "None: `source` names the weights")
        require(amp in (True, False, "auto"), key + "amp", amp, "True, False or 'auto'")
        if spec is not None:
            ensemble = Ensemble.blank(Spec.from_dict(spec), output_stride)
        elif source is not None:
            ensemble = load_ensemble(source, output_stride)
        else:
            raise InputError("No backbone is named. Pass --backbone, or set model.backbone.source.")
        self._unread = source if spec is not None else None
        self.spec, self.channels, self.amp = ensemble.spec, ensemble.channels, amp
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval
        self.chosen = _choose(outputs, ensemble.spec.num_members)
        self.output_names = [output_names(ensemble.spec.num_members)[i] for i in self.chosen]
        self.trunk, self.branches = self._parts(ensemble)
        dilations = ensemble.spec.dilations if dilations is None else dilations
        valid = isinstance(dilations, list | tuple) and all(x in DILATIONS for x in dilations)
        require(valid, key + "dilations", dilations, f"a list from {DILATIONS}")
        for output, factor in zip(ensemble.outputs, dilations, strict=False):
            _dilate(output, factor)
        self.shared = len(self.trunk.stages)
        self.requires_grad_(False)
        for layer in self._trainable():
            layer.requires_grad_(True)
        self.train(False)

    @property
    def fine_tuned(self) -> bool:
        return self.frozen_stages < 4

    def init_weights(self) -> None:
        if self._unread is not None:
            stored = self._parts(load_ensemble(self._unread))
            for own, part in zip((self.trunk, self.branches), stored, strict=True):
                own.load_state_dict(part.state_dict())
            self._unread, self._folded = None, ()

    def train(self, mode: bool = True) -> QDBackbone:
        super().train(mode)
        if self.fine_tuned:
            self._folded = ()
            for layer in self._trainable():
                layer.train(mode and not self.norm_eval)
        return self

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        if len(self.branches) > 1:
            raise InputError(
                f"QDBackbone has {len(self.branches)} outputs, and a stock segmentor reads one. "
                "Set model.backbone.outputs to a member's index, or model.type to 'QDSegmentor'."
            )
        return tuple(self.pyramids(inputs)[0])

    def pyramids(
        self, inputs: Tensor, outputs: Iterable[int] | None = None
    ) -> dict[int, list[Tensor]]:
        """The four maps of each output, by its position. The trunk runs once."""
        dtype, tracing = self.dtype_on(inputs.device), torch.jit.is_tracing()
        inputs = enlarged(inputs)
        parts: Sequence[Any] = (self.trunk, *self.branches)
        mode: Any = nullcontext()
        if not tracing:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        if self.training and self.fine_tuned:
            if dtype != torch.float32:
                mode = torch.autocast(inputs.device.type, dtype)
        elif not tracing:  # a trace must hold the model's own weights
            parts, inputs, mode = self.folded(parts, dtype), inputs.to(dtype), torch.no_grad()

        with mode:
            shared, found = parts[0](inputs), {}
            common = [x.float() for x in shared]
            for output in range(len(self.branches)) if outputs is None else outputs:
                x, found[output] = shared[-1], list(common)
                for stage in parts[1 + output]:
                    x = stage(x)
                    found[output].append(x.float())
        return found

    def dtype_on(self, device: torch.device) -> torch.dtype:
        if not (has_bfloat16(device) if self.amp == "auto" else self.amp):
            return torch.float32
        return choose_dtype("mixed" if device.type == "cuda" else "bfloat16", device)

    def _parts(self, ensemble: Ensemble) -> tuple[Any, Any]:
        return ensemble.trunk, nn.ModuleList(ensemble.outputs[i].stages for i in self.chosen)

    def _trainable(self) -> list[nn.Module]:
        """Each once. The stem is layer 0."""
        paths = ([self.trunk.stem, *self.trunk.stages, *branch] for branch in self.branches)
        return list(dict.fromkeys(x for path in paths for x in path[self.frozen_stages + 1 :]))


def _dilate(branch: nn.Module, factor: float) -> None:
    """Only where padding keeps a map's size, and never below 1."""
    for layer in branch.modules():
        if isinstance(layer, nn.Conv2d):
            reach, before = layer.kernel_size[0] // 2, layer.dilation[0]
            if layer.kernel_size[0] % 2 and layer.padding == (reach * before,) * 2 and reach:
                after = max(1, int(before * factor))
                layer.dilation, layer.padding = (after, after), (reach * after, reach * after)


def _choose(outputs: Outputs, num_members: int) -> list[int]:
    choices = output_choices(num_members)
    asked: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    known = bool(asked) and all(isinstance(x, str | int) and x in choices for x in asked)
    require(known, "model.backbone.outputs", outputs, f"among {list(choices)} for this backbone")
    return sorted({index for name in asked for index in choices[name]})
