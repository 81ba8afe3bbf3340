"""A segmentor with a decoder for each branch of an ensemble, on one pass of the trunk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from mmengine.config import ConfigDict
from mmengine.model import ModuleList
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from pydantic import PositiveInt
from torch import Tensor, nn

from qd4v_core.errors import require
from qd4v_core.models.features import FeatureExtractor
from qd4v_core.parallel.processes import Processes
from qd4v_core.settings import checked, validated
from qd4v_dense.pixels.fusion import Fuser, Fusion, as_probabilities
from qd4v_dense.pixels.tiles import Tiling, sliding_windows
from qd4v_dense.seg.decoders import build_decoder, decode, last_head
from qd4v_dense.seg.head import READ_THE_IMAGE
from qd4v_dense.seg.samples import attach, mask_of, restore, tiled_masks

Settings = Mapping[str, Any]


@MODELS.register_module()
class QDSegmentor(BaseSegmentor):
    """Takes `EncoderDecoder`'s arguments, with a `QDBackbone`, and the fields of `Fusion`.

    The neck and heads are repeated for each branch. A list of decode heads is a cascade. The
    preprocessor's statistics come from the backbone, so one config fits any checkpoint.

    `tile` is a side in pixels, or ``'auto'`` to tile only large images. A tiled prediction has
    no ``seg_logits``, so only QD4V's own commands set it.
    """

    def __init__(
        self,
        backbone: Settings,
        decode_head: Settings | Sequence[Settings],
        neck: Settings | None = None,
        auxiliary_head: Settings | Sequence[Settings] | None = None,
        fusion: Settings | None = None,
        data_preprocessor: Settings | None = None,
        train_cfg: Settings | None = None,
        test_cfg: Settings | None = None,
        num_stages: int | None = None,
        pretrained: str | None = None,
    ) -> None:
        super().__init__()
        settings = validated(Fusion, fusion or {}, "model.fusion.")
        require(neck is None or not settings.joint, "model.neck", neck, "None, to fuse features")
        self.test_cfg = _checked(test_cfg or {})
        self.tile: int | str | None = None
        if isinstance(decode_head, Mapping) and decode_head.get("type") in READ_THE_IMAGE:
            expected = f"one that fuses predictions, for a {decode_head['type']}"
            require(not settings.joint, "model.fusion.method", settings.method, expected)
            backbone = {**backbone, "detail": backbone.get("detail") or True}
        self.backbone = MODELS.build(backbone)
        self.data_preprocessor = _preprocessor(data_preprocessor or {}, self.backbone.extractor)

        parts = {"decode_head": decode_head, "neck": neck, "auxiliary_head": auxiliary_head}
        parts.update(train_cfg=train_cfg, test_cfg=self.test_cfg)
        names, levels = self.backbone.branch_names, self.backbone.levels
        self.decoders = ModuleList(
            build_decoder(parts, [x.channels for x in own]) for own in levels
        )
        self.align_corners = self.decoders[0].align_corners
        self.num_classes = self.out_channels = self.decoders[0].num_classes
        scales = [scale for _, scale in getattr(self.backbone.spec, "uses", ())]
        self.tiling = Tiling(self.num_classes, zoom=max([1, *scales]))
        self.fuser = Fuser(settings, names, self.num_classes)
        if settings.joint:
            self.decoders.append(build_decoder(parts, self.fuser.joint_channels(levels), fit=True))

    @property
    def decode_head(self) -> nn.Module:
        """The first branch's, for tools that ask a segmentor about its head."""
        return last_head(self.decoders[0])

    def extract_feat(
        self, inputs: Tensor, heads: Sequence[int] | None = None
    ) -> dict[int, list[Tensor]]:
        """The maps that each decoder reads, or each of `heads`."""
        heads, joint = heads or range(len(self.decoders)), len(self.fuser.names)
        branches = {i for head in heads for i in (self.fuser.used if head == joint else [head])}
        maps = self.backbone.pyramids(inputs, sorted(branches))
        if joint in heads:
            maps[joint] = self.fuser.join(maps, self.backbone.levels)
        return {head: maps[head] for head in heads}

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        """Each decoder has its own loss, and so trains as it would alone."""
        labels = torch.cat([sample.gt_sem_seg.data.flatten() for sample in data_samples])
        pixels = labels.bincount(minlength=self.num_classes)[: self.num_classes]
        Processes.current(pixels.device).all_reduce(pixels)
        self.fuser.class_pixels += pixels
        losses, names = {}, [*self.fuser.names, "joint"]
        for head, maps in self.extract_feat(inputs).items():
            if self.fuser.settings.joint and head not in self.fuser.sources:
                maps = [x.detach() for x in maps]  # these heads are there only to be scored
            own = self.decoders[head].loss(maps, data_samples)
            losses.update(add_prefix(own, names[head].replace(" ", "_")))
        return losses

    def logits(
        self, inputs: Tensor, heads: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Decoders' numbers with their balanced logits at the inputs' size, one at a time."""
        size, totals = inputs.shape[-2:], {}
        if self.test_cfg.mode == "slide":
            windows = list(sliding_windows(size, self.test_cfg.crop_size, self.test_cfg.stride))
        elif not torch.jit.is_tracing() and self.tiling.cuts(size):
            windows = [window for window, _ in self.tiling.tiles(size)]
        else:
            yield from self._whole(inputs, heads)
            return
        visits = inputs.new_zeros(size)
        for ys, xs in windows:
            visits[ys, xs] += 1
            for head, part in self._whole(inputs[..., ys, xs], heads):
                if head not in totals:
                    totals[head] = inputs.new_zeros(*part.shape[:2], *size)
                totals[head][..., ys, xs] += part
        for head in list(totals):
            yield head, totals.pop(head).div_(visits)

    def _whole(self, inputs: Tensor, heads: Sequence[int] | None) -> Iterator[tuple[int, Tensor]]:
        dtype = self.backbone.dtype_on(inputs.device)
        for head, maps in self.extract_feat(inputs, heads).items():
            logits = decode(self.decoders[head], maps, inputs.shape[-2:], dtype)
            yield head, logits.add_(self.fuser.offsets[:, None, None])

    def fused(self, inputs: Tensor, heads: Sequence[int] | None = None) -> Tensor:
        """The logits of the fusion. A branch that it leaves out is not computed."""
        each = self.logits(inputs, heads or self.fuser.needed or self.fuser.sources)
        return self.fuser((head, as_probabilities(logits)) for head, logits in each)

    def all_logits(self, inputs: Tensor) -> Iterator[Tensor]:
        """Each branch's, and then the fusion's."""
        total = None
        for head, logits in self.logits(inputs):
            total = self.fuser.add(total, head, logits.softmax(dim=1))
            if head < len(self.fuser.names):
                yield logits
        assert total is not None
        yield self.fuser.finish(total)

    def encode_decode(self, inputs: Tensor, batch_img_metas: Any = None) -> Tensor:
        return self.fused(inputs)

    inference = _forward = encode_decode

    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None
    ) -> list[SegDataSample]:
        """A sample with labels is there to be scored, so it gets each branch's mask too."""
        samples = data_samples or [SegDataSample() for _ in inputs]
        scored = any("gt_sem_seg" in sample for sample in samples)
        masks: list[list[Tensor]] = [[] for _ in samples]
        for logits in self.all_logits(inputs) if scored else [self.fused(inputs)]:
            pairs = zip(logits, samples, strict=True)
            restored = [restore(x, sample.metainfo, self.align_corners) for x, sample in pairs]
            for own, x in zip(masks, restored, strict=True):
                own.append(mask_of(x))
        for sample, own, fused in zip(samples, masks, restored, strict=True):
            attach(sample, torch.stack(own), fused)
        return samples

    def test_step(self, data: Mapping[str, Any]) -> list[SegDataSample]:
        if self.tile is None:
            return super().test_step(data)
        tiling = replace(self.tiling, forced=self.tile if isinstance(self.tile, int) else None)
        found = []
        for image, sample in zip(data["inputs"], data["data_samples"], strict=True):
            if tiling.cuts(image.shape[1:], sample.ori_shape):
                found.append(attach(sample, tiled_masks(self, image, sample, tiling).masks))
            else:
                found += super().test_step({"inputs": [image], "data_samples": [sample]})
        return found

    val_step = test_step


def _checked(test_cfg: Settings) -> ConfigDict:
    found = ConfigDict({"mode": "whole", **test_cfg})
    if checked("model.test_cfg.mode", found.mode, Literal["whole", "slide"]) == "slide":
        for key in ("crop_size", "stride"):
            why, sides = ": it is a height and a width, in pixels", tuple[PositiveInt, PositiveInt]
            found[key] = checked(f"model.test_cfg.{key}", found.get(key), sides, why)
        covers = all(a <= b for a, b in zip(found.stride, found.crop_size, strict=True))
        require(covers, "model.test_cfg.stride", found.stride, "no larger than crop_size")
    return found


def _preprocessor(given: Settings, extractor: FeatureExtractor) -> nn.Module:
    steps = extractor.normalisation
    return MODELS.build(
        {
            "type": "SegDataPreProcessor",
            **({} if given.get("size") else {"size_divisor": 1}),
            **given,
            "mean": [255 * value for value in steps.mean],
            "std": [255 * value for value in steps.std],
            "bgr_to_rgb": True,
        }
    )
