"""An ensemble, or one of its branches, as a Detectron2 backbone."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_pretrain.core.errors import InputError, require
from qd4v_pretrain.core.settings import checked
from qd4v_pretrain.models.features import (
    ExtractorHost,
    FeatureExtractor,
    Level,
    Maps,
    Normalisation,
    member_choices,
)
from qd4v_pretrain.models.loading import load_extractor

SPEC_PREFIX = "json:"  # a config would read bare JSON as a dict, and refuse it
_KEY = "QD4V.BRANCHES (or QD4V.OUTPUTS)"
_STRIDES = (4, 8, 16, 32)
_LEVELS = ("res2", "res3", "res4", "res5")


class QDBackbone(ExtractorHost, Backbone):
    """With one branch it gives ``res2`` to ``res5``, as a stock ResNet does. With several, the
    levels that are not shared are numbered: ``res5_0``, ``res5_1`` and so on. A ViT has one
    stride, so all four levels are its last map, resampled.

    Args:
        source: An ensemble's checkpoint, a foreign state dict, or a timm name.
        branches, outputs: Two names for ``'all'``, ``'members'``, ``'baseline'``, or one member,
            as ``'member0'``.
        pixel_mean, pixel_std, input_format: The meta-architecture's. What it does to an image is
            undone, and the checkpoint's own preprocessing applied.
        freeze_at: As Detectron2's: 1 freezes the stem, and 5 everything. Batch norm is always
            frozen.
        output_stride: 32, or 16 or 8 by dilation.
        spec: In place of `source`, the description of a network whose weights are loaded later.
    """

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
        branches: str | None = None,
    ) -> None:
        super().__init__()
        freeze_at = checked("MODEL.BACKBONE.FREEZE_AT", freeze_at, int, ge=0, le=5)
        checked("INPUT.FORMAT", input_format, str, choices=("RGB", "BGR"))
        if spec is None and not source:
            raise InputError("No backbone is named. Pass --backbone, or set QD4V.BACKBONE.")
        whole = load_extractor(source, spec, output_stride)
        extractor = whole.select(_choose(branches or outputs, whole))
        # By a level's name, the ViT's map that it is resampled from, and its own stride.
        self._resampled: dict[str, tuple[Level, float]] = {}
        pyramids = [self._pyramid(member.levels) for member in extractor.feature_info]
        if any(level.stride not in _STRIDES for own in pyramids for level in own):
            raise InputError(
                f"{whole.spec.origin} gives no pyramid of strides, which a detector needs. Name it "
                "with no scale."
            )
        frozen = freeze_at == 5 or not self._resampled
        require(frozen, "MODEL.BACKBONE.FREEZE_AT", freeze_at, "5 for a ViT, which stays frozen")
        self.host(extractor.train_only(extractor.deeper_than(freeze_at - 1)))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        self.freeze_at, self.reverse = freeze_at, input_format == "BGR"
        step = -1 if self.reverse else 1
        mean, std = (tuple(x / 255 for x in list(own)[::step]) for own in (pixel_mean, pixel_std))
        self.given = Normalisation(mean, std)
        # For each branch, its levels by Detectron2's names, and then all of them by `forward`'s.
        self.levels = [dict(zip(_LEVELS[-len(own) :], own, strict=True)) for own in pyramids]
        self._named = {
            name if all(x.get(name) == own[name] for x in self.levels) else f"{name}_{i}": own[name]
            for name in _LEVELS
            for i, own in enumerate(self.levels)
            if name in own
        }

    def _pyramid(self, levels: Sequence[Level]) -> Sequence[Level]:
        if len({level.stride for level in levels}) > 1:
            return levels[-len(_LEVELS) :]
        last = levels[-1]
        made = [Level(f"{last.name} at {x}", last.channels, x) for x in _STRIDES]
        nearest = min(_STRIDES, key=lambda stride: abs(math.log(stride / last.stride)))
        self._resampled.update({x.name: (last._replace(stride=nearest), x.stride) for x in made})
        return made

    @property
    def size_divisibility(self) -> int:
        """Detectron2 pads to it, and takes 0 for any size."""
        divisor = _STRIDES[-1] if self._resampled else self.extractor.size_divisor
        return divisor if divisor > 1 else 0

    def maps_for(self, wanted: Collection[str]) -> set[str]:
        """The extractor's maps that these levels are, or are made from."""
        return {self._resampled[x][0].name if x in self._resampled else x for x in wanted}

    def output_shape(self) -> dict[str, ShapeSpec]:
        return shapes_of(self._named)

    def forward(self, images: Tensor) -> Maps:
        wanted = {level.name for level in self._named.values()}
        maps = self.finish(self.start(images, wanted), wanted)
        return {name: maps[level.name] for name, level in self._named.items()}

    @torch.no_grad()
    def start(self, images: Tensor, wanted: Collection[str]) -> Maps:
        """Through the frozen stages. What this gives can be kept, and finished many times."""
        extractor, trainable = self.extractor, self.extractor.deeper_than(self.freeze_at - 1)
        inputs = extractor.prepare(images.flip(1) if self.reverse else images, self.given)
        frozen = self.maps_for(wanted) - {stage.name for stage in trainable}
        maps = extractor.compute(inputs, sorted(frozen | extractor.inputs_of(trainable)))
        for name, _, stride in {self._resampled[x][0] for x in wanted if x in self._resampled}:
            maps[name] = _resize(maps[name], [-(-side // int(stride)) for side in images.shape[2:]])
        return maps

    def finish(self, started: Maps, wanted: Collection[str]) -> Maps:
        """The trunk gets the mean of the branches' gradients, so one learning rate suits any
        number of them.
        """
        extractor, count = self.extractor, len(self.levels)
        trainable = extractor.deeper_than(self.freeze_at - 1)
        trunk = [stage.name for stage in trainable if stage.in_trunk and count > 1]
        shared = extractor.compute(started, trunk)
        shared = {name: _ScaleGradient.apply(x, 1 / count) for name, x in shared.items()}
        maps = extractor.compute({**started, **shared}, self.maps_for(wanted))
        for name in self._resampled.keys() & set(wanted):
            source, stride = self._resampled[name]
            sides = maps[source.name].shape[2:]
            size = [math.ceil(int(side) * source.stride / stride) for side in sides]
            maps[name] = _resize(maps[source.name], size)
        return {name: maps[name] for name in wanted}


def _resize(maps: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def shapes_of(levels: Mapping[str, Level]) -> dict[str, ShapeSpec]:
    return {
        name: ShapeSpec(channels=x.channels, stride=int(x.stride)) for name, x in levels.items()
    }


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output * ctx.factor, None


def _choose(outputs: str, extractor: FeatureExtractor) -> list[int]:
    choices = {
        f"member{name}" if isinstance(name, int) else name: chosen
        for name, chosen in member_choices(extractor).items()
    }
    known = isinstance(outputs, str) and outputs in choices
    require(known, _KEY, outputs, f"one of {', '.join(choices)} for this backbone")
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
        cfg.QD4V.BRANCHES or cfg.QD4V.OUTPUTS,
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
    top = LastLevelP6P7(bottom_up.levels[0]["res5"].channels, cfg.MODEL.FPN.OUT_CHANNELS)
    return pyramid(cfg, bottom_up, top)


def pyramid(cfg: CfgNode, bottom_up: Backbone, top: nn.Module) -> FPN:
    fpn = cfg.MODEL.FPN
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top, fpn.FUSE_TYPE)


def _single(cfg: CfgNode) -> QDBackbone:
    backbone = build_qd_backbone(cfg)
    expected = "one branch under an FPN, such as member0 or baseline. QDRCNN takes several"
    require(len(backbone.levels) == 1, _KEY, cfg.QD4V.BRANCHES or cfg.QD4V.OUTPUTS, expected)
    return backbone
