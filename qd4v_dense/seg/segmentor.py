"""The `Segmenter` as an mmsegmentation segmentor, with stock necks, heads and losses."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.model import ModuleList, revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor, nn

from qd4v_core.errors import require
from qd4v_core.models.features import Normalisation
from qd4v_core.parallel.processes import Processes
from qd4v_core.settings import validated
from qd4v_dense.pixels.decoders import second_head_in
from qd4v_dense.pixels.fusion import Fusion
from qd4v_dense.pixels.segmenter import ANEW, Segmenter, SegmenterSettings
from qd4v_dense.pixels.tiles import Windows
from qd4v_dense.pixels.views import mask_of, segment_in_tiles
from qd4v_dense.seg.data.samples import as_view, attach, view_in
from qd4v_dense.seg.decoders import StockHeads

Settings = Mapping[str, Any]


@MODELS.register_module()
class QDSegmentor(Segmenter, BaseSegmentor):
    """Takes `EncoderDecoder`'s arguments, with a `QDBackbone`, and the fields of `Fusion`.

    The neck and heads are repeated for each branch. A list of decode heads is a cascade. A branch
    that the backbone gives `twice` has `second_head` alone the second time. The preprocessor's
    statistics come from the backbone, so one config fits any checkpoint.

    Only QD4V's own commands set `tile` and `compute`, which a runner cannot pass. `tile` is a side
    in pixels, or ``'auto'`` to tile only large images. A tiled prediction has no ``seg_logits``.
    """

    forward = BaseSegmentor.forward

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
        second_head: Settings | None = None,
    ) -> None:
        fusing = validated(Fusion, fusion or {}, "model.fusion.")
        require(neck is None or not fusing.joint, "model.neck", neck, "None, to fuse features")
        testing = ConfigDict({"mode": "whole", **(test_cfg or {})})
        parts = {"decode_head": decode_head, "neck": neck, "auxiliary_head": auxiliary_head}
        heads = StockHeads({**parts, "train_cfg": train_cfg, "test_cfg": testing})
        if heads.reads_image:
            backbone = {**backbone, "detail": backbone.get("detail") or True}
        built = MODELS.build(backbone)
        last = decode_head if isinstance(decode_head, Mapping) else decode_head[-1]
        classes = last["num_classes"]
        second = {**second_head_in({"second_head": second_head}), "num_classes": classes}
        seconds = StockHeads({**heads.arguments, **dict.fromkeys(parts), "decode_head": second})
        settings = SegmenterSettings(
            classes, built.settings, heads, fusing, Windows.of(testing), second_head=seconds
        )
        super().__init__(settings, built)
        self.decoders = ModuleList(self.decoders)  # which passes `init_weights` on
        self.data_preprocessor = _preprocessor(data_preprocessor, built.extractor.normalisation)
        self.test_cfg = testing
        self.out_channels = self.num_classes
        self.tile: int | str | None = None
        self.compute = ANEW

    @property
    def windows(self) -> Windows | None:
        """As `test_cfg` has them, since users of mmsegmentation change that."""
        testing = self.test_cfg
        return Windows(testing.crop_size, testing.stride) if testing.mode == "slide" else None

    @windows.setter
    def windows(self, windows: Windows | None) -> None:
        sliding = {} if windows is None else {"mode": "slide", **windows._asdict()}
        self.test_cfg = ConfigDict({"mode": "whole", **sliding})

    @property
    def decode_head(self) -> nn.Module:
        """The first branch's, for tools that ask a segmentor about its head."""
        return self.decoders[0].last_head

    @property
    def pads(self) -> bool:
        return bool(self.data_preprocessor.test_cfg)

    def normalise(self, pixels: Tensor) -> Tensor:
        """By the config's preprocessor, which takes BGR."""
        if torch.jit.is_tracing():
            return super().normalise(pixels)
        data = {"inputs": list(pixels.flip(1)), "data_samples": [SegDataSample() for _ in pixels]}
        return self.data_preprocessor(data, False)["inputs"]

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

    def encode_decode(self, inputs: Tensor, batch_img_metas: Any = None) -> Tensor:
        return self.fused(inputs, self.compute)

    inference = _forward = encode_decode

    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None
    ) -> list[SegDataSample]:
        """A sample with labels is there to be scored, so it gets each branch's mask too."""
        samples = data_samples or [SegDataSample() for _ in inputs]
        views = [view_in(own, sample) for own, sample in zip(inputs, samples, strict=True)]
        scored = any("gt_sem_seg" in sample for sample in samples)
        masks: list[list[Tensor]] = [[] for _ in samples]
        for logits in self.all_logits(inputs, self.compute) if scored else [self.inference(inputs)]:
            pairs = zip(views, logits, strict=True)
            restored = [view.restore(own, self.align_corners) for view, own in pairs]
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
                tiled = segment_in_tiles(self, as_view(image, sample), tiling, compute=self.compute)
                found.append(attach(sample, tiled.masks))
            else:
                found += super().test_step({"inputs": [image], "data_samples": [sample]})
        return found

    val_step = test_step


def _preprocessor(given: Settings | None, steps: Normalisation) -> nn.Module:
    given = given or {}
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


def build_segmentor(cfg: Settings) -> Any:
    """From the section ``model``."""
    with DefaultScope.overwrite_default_scope("mmseg"), warnings.catch_warnings():
        # mmsegmentation's remarks on its own code and defaults, which a user cannot act on.
        warnings.filterwarnings("ignore", ".*(build_loss|avg_non_ignore|binary segmentation)")
        return revert_sync_batchnorm(MODELS.build(ConfigDict(cfg["model"])))
