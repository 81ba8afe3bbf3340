"""Runs a stored segmenter on decoded images, through the pipeline that scored it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image
from torch import Tensor

from qd4v_dense.inference.results import Legend, SegmentationResult
from qd4v_dense.probe.tiles import MARGIN, STEP, is_large, most_likely, tile_side
from qd4v_dense.seg.data.transforms import LOAD_IMAGE, as_loaded
from qd4v_dense.seg.samples import restore, tiled_masks
from qd4v_dense.seg.store import Segmenter
from qd4v_pretrain.core.devices import images_at_once
from qd4v_pretrain.core.errors import require

LOADING = (*LOAD_IMAGE, "LoadImageFromFile", "QDLoadMask", "LoadAnnotations")


class Predictor:
    def __init__(self, segmenter: Segmenter, tile: int | None = None) -> None:
        valid = tile is None or (tile % STEP == 0 and tile >= 3 * MARGIN)
        require(valid, "--tile", tile, f"a multiple of {STEP}, and {3 * MARGIN} or more")
        self.model, self.tile, dataset = segmenter.model.eval(), tile, segmenter.cfg.dataset
        self.legend = Legend(list(dataset.classes), list(dataset.palette))
        self.bands, self.labels = dataset.get("bands"), segmenter.labels
        steps = segmenter.cfg.test_dataloader.dataset.pipeline
        with DefaultScope.overwrite_default_scope("mmseg"):
            self.pipeline = Compose([step for step in steps if step.type not in LOADING])

    def batch_size(self, size: tuple[int, int]) -> int:
        return images_at_once(size[0] * size[1], self.model.fuser.weights.device)

    def pack(self, image: Image.Image) -> dict[str, list[Any]]:
        return _batch([self.pipeline(as_loaded(image))])

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> list[SegmentationResult]:
        packed = (self.pipeline(as_loaded(image)) for image in images)
        alike = groupby(packed, key=lambda x: (x["inputs"].shape[1:], self._is_tiled(x)))
        found = (x for (_, tiled), own in alike for x in self._segment(list(own), tiled))
        return [
            SegmentationResult(image, self.legend, *(x.cpu().numpy() for x in maps))
            for image, maps in zip(images, found, strict=True)
        ]

    def _is_tiled(self, packed: dict[str, Any]) -> bool:
        sizes = (packed["inputs"].shape[1:], packed["data_samples"].ori_shape)
        return self.tile is not None or is_large(*sizes, self.model.num_classes)

    def _segment(self, alike: list[Any], tiled: bool) -> Iterator[tuple[Tensor, Tensor]]:
        model = self.model
        if tiled:
            side = self.tile or tile_side(model.num_classes)
            for own in alike:
                masks, confidence = tiled_masks(model, own["inputs"], own["data_samples"], side)
                yield masks[-1], confidence
            return
        count = self.batch_size(alike[0]["inputs"].shape[1:])
        for start in range(0, len(alike), count):
            data = model.data_preprocessor(_batch(alike[start : start + count]), False)
            for logits, own in zip(model.fused(data["inputs"]), data["data_samples"], strict=True):
                yield most_likely(restore(logits, own.metainfo, model.align_corners))


def _batch(packed: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [own[key] for own in packed] for key in packed[0]}
