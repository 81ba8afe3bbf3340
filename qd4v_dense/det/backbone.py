"""Any members, or one of them, as a Detectron2 backbone."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from detectron2.modeling.roi_heads.cascade_rcnn import _ScaleGradient
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.devices import allows_int8
from qd4v_core.errors import InputError, require
from qd4v_core.models.features import (
    Compute,
    ExtractorHost,
    FeatureExtractor,
    Level,
    Maps,
    Normalisation,
    member_choices,
)
from qd4v_core.models.loading import load_extractor
from qd4v_core.settings import checked
from qd4v_dense.det.config import branches_of, sources_of
from qd4v_dense.det.levels import IMAGE, NAMES, STRIDES, Part, as_level, has_pyramid, lay_out
from qd4v_dense.det.neck import QDNeck

SPEC_PREFIX = "json:"  # a config would read bare JSON as a dict, and refuse it
_KEY = "QD4V.BRANCHES"
NECKS = ("auto", "fpn", "qd")


class QDBackbone(ExtractorHost, Backbone):
    """With one branch it gives ``res2`` to ``res5``, as a stock ResNet does. With several, the
    levels that are not shared are numbered: ``res5_0``, ``res5_1`` and so on. A ViT's maps,
    or those of a member at another scale, are resampled to these strides and concatenated.

    Args:
        source: An ensemble's checkpoint, a foreign state dict, or a timm name, with perhaps
            ``@`` and a scale. Or a list of those, whose branches are all members.
        branches: ``'all'``, ``'members'``, ``'baseline'``, one member, as ``'member0'``, or several
            of those with commas between.
        pixel_mean, pixel_std, input_format: The meta-architecture's. What it does to an image is
            undone, and the checkpoint's own preprocessing applied.
        freeze_at: As Detectron2's: 1 freezes the stem, and 5 everything. Batch norm is always
            frozen.
        output_stride: 32, or 16 or 8 by dilation.
        spec: In place of `source`, the description of a network whose weights are loaded later.
        detail: The convolutional network whose two finest levels a ViT borrows. Left out, it is the
            first among `source`. With none, a ViT's fine levels are the image's own patches.
        context: Give each convolutional source the first ViT's last map too.
    """

    def __init__(
        self,
        source: str | Sequence[str] | None = None,
        branches: str = "all",
        *,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        input_format: str,
        freeze_at: int = 5,
        output_stride: int = 32,
        spec: Mapping[str, Any] | None = None,
        detail: str | None = None,
        context: bool = False,
    ) -> None:
        super().__init__()
        freeze_at = checked("MODEL.BACKBONE.FREEZE_AT", freeze_at, int, ge=0, le=5)
        checked("INPUT.FORMAT", input_format, str, choices=("RGB", "BGR"))
        if spec is None and not source:
            raise InputError("No backbone is named. Pass --backbone, or set QD4V.BACKBONE.")
        whole = load_extractor(source, spec, output_stride, (), detail or None, context)
        extractor = whole.select(_choose(branches, whole))
        self.host(extractor.train_only(extractor.deeper_than(freeze_at - 1)))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        self.freeze_at, self.reverse = freeze_at, input_format == "BGR"
        step = -1 if self.reverse else 1
        mean, std = (tuple(x / 255 for x in list(own)[::step]) for own in (pixel_mean, pixel_std))
        self.given = Normalisation(mean, std)
        self.have_pyramids = [has_pyramid(member) for member in extractor.feature_info]
        layouts = [lay_out(member) for member in extractor.feature_info]
        self._parts = {as_level(parts).name: parts for own in layouts for parts in own.values()}
        # For each branch, its levels by Detectron2's names, and then all of them by `forward`'s.
        self.levels = [{name: as_level(parts) for name, parts in own.items()} for own in layouts]
        self._named = {
            name if all(x.get(name) == own[name] for x in self.levels) else f"{name}_{i}": own[name]
            for name in NAMES
            for i, own in enumerate(self.levels)
            if name in own
        }

    @property
    def frozen(self) -> bool:
        return self.freeze_at == 5

    @property
    def size_divisibility(self) -> int:
        """Detectron2 pads to it, and takes 0 for any size."""
        divisor = self.extractor.size_divisor if all(self.have_pyramids) else STRIDES[-1]
        return divisor if divisor > 1 else 0

    def parts_of(self, levels: Collection[str]) -> list[Part]:
        return sorted({part for name in levels for part in self._parts[name]})

    def output_shape(self) -> dict[str, ShapeSpec]:
        return shapes_of(self._named)

    def forward(self, images: Tensor) -> Maps:
        wanted = {level.name for level in self._named.values()}
        maps = self.finish(self.start(images, wanted), wanted, images.shape[2:])
        return {name: maps[level.name] for name, level in self._named.items()}

    @torch.no_grad()
    def start(
        self,
        images: Tensor,
        wanted: Collection[str],
        dtype: torch.dtype = torch.float32,
        compute: Compute = FeatureExtractor.compute,
    ) -> Maps:
        """Through the frozen stages. What this gives can be kept, and finished many times."""
        extractor, trainable = self.extractor, self.extractor.deeper_than(self.freeze_at - 1)
        inputs = extractor.prepare(images.flip(1) if self.reverse else images, self.given)
        later = {stage.name for stage in trainable}
        parts = [part for part in self.parts_of(wanted) if part.source not in later]
        ends = extractor.inputs_of(trainable)
        maps = compute(extractor, inputs, sorted({x.source for x in parts} - {IMAGE} | ends), dtype)
        if any(part.source == IMAGE for part in parts):
            maps[IMAGE] = F.interpolate(next(iter(inputs.values())), images.shape[2:])
        made = {part.name: part.made_from(maps[part.source], images.shape[2:]) for part in parts}
        return {**{name: maps[name] for name in ends}, **made}

    def finish(self, started: Maps, wanted: Collection[str], size: Sequence[int]) -> Maps:
        """The `wanted` levels of images of this height and width. The trunk gets the mean of the
        branches' gradients, so one learning rate suits any number of them.
        """
        extractor, count = self.extractor, len(self.levels)
        if parts := [part for part in self.parts_of(wanted) if part.name not in started]:
            trainable = extractor.deeper_than(self.freeze_at - 1)
            trunk = [stage.name for stage in trainable if stage.in_trunk and count > 1]
            shared = extractor.compute(started, trunk)
            shared = {name: _ScaleGradient.apply(x, 1 / count) for name, x in shared.items()}
            maps = extractor.compute({**started, **shared}, {part.source for part in parts})
            started = {**started, **{x.name: x.made_from(maps[x.source], size) for x in parts}}
        own = {name: [started[part.name] for part in self._parts[name]] for name in wanted}
        return {name: x[0] if len(x) == 1 else torch.cat(x, dim=1) for name, x in own.items()}


def shapes_of(levels: Mapping[str, Level]) -> dict[str, ShapeSpec]:
    return {
        name: ShapeSpec(channels=x.channels, stride=int(x.stride)) for name, x in levels.items()
    }


def _choose(branches: str, extractor: FeatureExtractor) -> list[int]:
    choices = {
        f"member{name}" if isinstance(name, int) else name: chosen
        for name, chosen in member_choices(len(extractor.names)).items()
    }
    asked = [name.strip() for name in str(branches).split(",")]
    known = all(name in choices for name in asked)
    require(known, _KEY, branches, f"one of {', '.join(choices)} for this backbone")
    return sorted({index for name in asked for index in choices[name]})


@BACKBONE_REGISTRY.register()
def build_qd_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> QDBackbone:
    if "ImageNetPretrained" in cfg.MODEL.WEIGHTS:
        # Detectron2 matches such a file's tensors by the ends of their names, and some would fit.
        raise InputError(
            f"MODEL.WEIGHTS is {cfg.MODEL.WEIGHTS}, another backbone's weights. Set it to '': "
            "these come from QD4V.BACKBONE."
        )
    described = cfg.QD4V.SPEC and (cfg.MODEL.WEIGHTS or not sources_of(cfg))
    backbone = QDBackbone(
        sources_of(cfg),
        branches_of(cfg),
        pixel_mean=cfg.MODEL.PIXEL_MEAN,
        pixel_std=cfg.MODEL.PIXEL_STD,
        input_format=cfg.INPUT.FORMAT,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
        output_stride=32 // cfg.MODEL.RESNETS.RES5_DILATION,
        spec=json.loads(cfg.QD4V.SPEC.removeprefix(SPEC_PREFIX)) if described else None,
        detail=cfg.QD4V.DETAIL,
        context=cfg.QD4V.CONTEXT,
    )
    backbone.extractor.int8 = cfg.QD4V.INT8 and cfg.QD4V.PRECISION != "float32" and allows_int8()
    return backbone


@BACKBONE_REGISTRY.register()
def build_qd_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> Backbone:
    bottom_up = _single(cfg)
    return build_neck(cfg, bottom_up, *bottom_up.have_pyramids)


@BACKBONE_REGISTRY.register()
def build_qd_retinanet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec | None = None) -> FPN:
    bottom_up = _single(cfg)
    top = LastLevelP6P7(bottom_up.levels[0]["res5"].channels, cfg.MODEL.FPN.OUT_CHANNELS)
    return _fpn(cfg, bottom_up, top)


def build_neck(cfg: CfgNode, bottom_up: Backbone, own_pyramid: bool) -> Backbone:
    kind, model = checked("QD4V.NECK", cfg.QD4V.NECK, str, choices=NECKS), cfg.MODEL
    if kind == "fpn" or (kind == "auto" and own_pyramid):
        return _fpn(cfg, bottom_up, LastLevelMaxPool())
    read = [*model.RPN.IN_FEATURES, *model.ROI_HEADS.IN_FEATURES]
    return QDNeck(bottom_up, model.FPN.IN_FEATURES, model.FPN.OUT_CHANNELS, read)


def _fpn(cfg: CfgNode, bottom_up: Backbone, top: nn.Module) -> FPN:
    fpn = cfg.MODEL.FPN
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top, fpn.FUSE_TYPE)


def _single(cfg: CfgNode) -> QDBackbone:
    backbone = build_qd_backbone(cfg)
    expected = "one branch under an FPN, such as member0 or baseline. QDRCNN takes several"
    require(len(backbone.levels) == 1, _KEY, cfg.QD4V.BRANCHES, expected)
    return backbone
