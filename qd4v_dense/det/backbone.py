"""An ensemble, or one of its outputs, as a Detectron2 backbone."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn

from qd4v_dense.frozen import Frozen, output_choices
from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.models.ensemble import Ensemble, Spec, output_names
from qd4v_pretrain.models.loading import load_ensemble

Maps = dict[str, Tensor]

SPEC_PREFIX = "json:"  # a config would read bare JSON as a dict, and refuse it
_LEVELS = ("stem", "res2", "res3", "res4", "res5")


class QDBackbone(Frozen, Backbone):
    """With one output it gives ``res2`` to ``res5``, as a stock ResNet does. With several, the
    levels that are not shared are numbered: ``res5_0``, ``res5_1`` and so on.

    Args:
        source: An ensemble's checkpoint, a foreign state dict, or a timm name.
        outputs: ``'all'``, ``'members'``, ``'baseline'``, or one member, as ``'member0'``.
        pixel_mean, pixel_std, input_format: The meta-architecture's. What it does to a picture is
            undone, and the checkpoint's own preprocessing applied.
        freeze_at: As Detectron2's: 1 freezes the stem, and 5 everything. Batch norm is always
            frozen.
        output_stride: 32, or 16 or 8 by dilation.
        spec: In place of `source`, the description of a network whose weights are loaded later.
    """

    gain: Tensor
    shift: Tensor

    def __init__(
        self,
        source: str | None = None,
        outputs: str = "all",
        *,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        input_format: str,
        freeze_at: int = 5,
        output_stride: int = 32,
        spec: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require(freeze_at in range(6), "MODEL.BACKBONE.FREEZE_AT", freeze_at, "from 0 to 5")
        require(input_format in ("RGB", "BGR"), "INPUT.FORMAT", input_format, "RGB or BGR")
        if spec is not None:
            ensemble = Ensemble.blank(Spec.from_dict(spec), output_stride)
        elif source:
            ensemble = load_ensemble(source, output_stride)
        else:
            raise InputError("No backbone is named. Pass --backbone, or set QD4V.BACKBONE.")
        self.spec, self.freeze_at = ensemble.spec, freeze_at
        chosen = _choose(outputs, self.spec.num_members)
        self.output_names = [output_names(self.spec.num_members)[i] for i in chosen]
        self.trunk = ensemble.trunk
        self.branches: Any = nn.ModuleList(ensemble.outputs[i].stages for i in chosen)
        self.levels = {
            name: ShapeSpec(channels=channels, stride=min(2 ** (2 + i), output_stride))
            for i, (name, channels) in enumerate(zip(_LEVELS[1:], ensemble.channels, strict=True))
        }
        for level, _, layer in self._layers():
            layer.requires_grad_(level >= freeze_at)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        self.train(False)

        self.reverse = input_format == "BGR"
        step, ours = -1 if self.reverse else 1, self.spec.preprocessing
        mean, std = (torch.tensor(list(x)[::step]) for x in (pixel_mean, pixel_std))
        our_mean, our_std = (255 * torch.tensor(x) for x in (ours.mean, ours.std))
        self.register_buffer("gain", (std / our_std).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", ((mean - our_mean) / our_std).view(3, 1, 1), persistent=False)

    def name_of(self, level: str, output: int) -> str:
        own = len(self.branches) > 1 and _LEVELS.index(level) >= self.spec.branch_stage
        return f"{level}_{output}" if own else level

    def output_shape(self) -> dict[str, ShapeSpec]:
        outputs = range(len(self.branches))
        return {self.name_of(n, i): shape for n, shape in self.levels.items() for i in outputs}

    def forward(self, pictures: Tensor) -> Maps:
        return self.finish(self.start(pictures))

    @torch.no_grad()
    def start(self, pictures: Tensor) -> Maps:
        """Through the frozen layers. What this gives can be kept, and finished many times."""
        pictures = (pictures.flip(1) if self.reverse else pictures) * self.gain + self.shift
        maps = {"pictures": pictures.contiguous(memory_format=torch.channels_last)}
        frozen = [entry for entry in self._layers() if entry[0] < self.freeze_at]
        layers: Sequence[Any] = [layer for _, _, layer in frozen]
        if not torch.jit.is_tracing():  # a trace must hold the model's own weights
            layers = self.folded(layers)
        for (level, output, _), layer in zip(frozen, layers, strict=True):
            maps[self.name_of(_LEVELS[level], output)] = layer(maps[self._source(level, output)])
        needed = {*self.output_shape(), *self.loose_ends()}
        return {name: x for name, x in maps.items() if name in needed}

    def loose_ends(self) -> set[str]:
        """The maps of `start` that the layers which train read."""
        first = [output for level, output, _ in self._layers() if level == self.freeze_at]
        return {self._source(self.freeze_at, output) for output in first}

    def finish(self, started: Maps) -> Maps:
        """The trunk gets the mean of the outputs' gradients, so that a rate suits any number."""
        maps = dict(started)
        shared: Maps = {}
        for level, output, layer in self._layers():
            if level >= self.freeze_at:
                name, source = self.name_of(_LEVELS[level], output), self._source(level, output)
                in_trunk = level < self.spec.branch_stage
                maps[name] = layer(maps[source] if in_trunk else shared.get(source, maps[source]))
                if in_trunk and len(self.branches) > 1 and maps[name].requires_grad:
                    shared[name] = _ScaleGradient.apply(maps[name], 1 / len(self.branches))
        return {name: shared.get(name, maps[name]) for name in self.output_shape() if name in maps}

    def _layers(self) -> list[tuple[int, int, nn.Module]]:
        """Each one's level and output, in running order. The trunk's count as output 0."""
        layers = [(level, 0, x) for level, x in enumerate([self.trunk.stem, *self.trunk.stages])]
        for output, branch in enumerate(self.branches):
            layers += [(level, output, x) for level, x in enumerate(branch, self.spec.branch_stage)]
        return layers

    def _source(self, level: int, output: int) -> str:
        return self.name_of(_LEVELS[level - 1], output) if level else "pictures"


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, None]:
        return pull * ctx.factor, None


def _choose(outputs: str, num_members: int) -> list[int]:
    choices = {
        f"member{name}" if isinstance(name, int) else name: chosen
        for name, chosen in output_choices(num_members).items()
    }
    known = isinstance(outputs, str) and outputs in choices
    require(known, "QD4V.OUTPUTS", outputs, f"one of {', '.join(choices)} for this backbone")
    return choices[outputs]


@BACKBONE_REGISTRY.register()
def build_qd_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> QDBackbone:
    if "ImageNetPretrained" in cfg.MODEL.WEIGHTS:
        # Detectron2 matches such a file's tensors by the ends of their names, and some would fit.
        raise InputError(
            f"MODEL.WEIGHTS is {cfg.MODEL.WEIGHTS}, another backbone's weights. Set it to '': "
            "these come from QD4V.BACKBONE."
        )
    described = cfg.QD4V.SPEC and (cfg.MODEL.WEIGHTS or not cfg.QD4V.BACKBONE)
    return QDBackbone(
        cfg.QD4V.BACKBONE,
        cfg.QD4V.OUTPUTS,
        pixel_mean=cfg.MODEL.PIXEL_MEAN,
        pixel_std=cfg.MODEL.PIXEL_STD,
        input_format=cfg.INPUT.FORMAT,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
        output_stride=32 // cfg.MODEL.RESNETS.RES5_DILATION,
        spec=json.loads(cfg.QD4V.SPEC.removeprefix(SPEC_PREFIX)) if described else None,
    )


@BACKBONE_REGISTRY.register()
def build_qd_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> FPN:
    return pyramid(cfg, _single(cfg), LastLevelMaxPool())


@BACKBONE_REGISTRY.register()
def build_qd_retinanet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> FPN:
    bottom_up = _single(cfg)
    top = LastLevelP6P7(bottom_up.levels["res5"].channels, cfg.MODEL.FPN.OUT_CHANNELS)
    return pyramid(cfg, bottom_up, top)


def pyramid(cfg: CfgNode, bottom_up: Backbone, top: nn.Module) -> FPN:
    fpn = cfg.MODEL.FPN
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top, fpn.FUSE_TYPE)


def _single(cfg: CfgNode) -> QDBackbone:
    backbone = build_qd_backbone(cfg)
    expected = "one output under an FPN, such as member0 or baseline. QDRCNN takes several"
    require(len(backbone.branches) == 1, "QD4V.OUTPUTS", cfg.QD4V.OUTPUTS, expected)
    return backbone
