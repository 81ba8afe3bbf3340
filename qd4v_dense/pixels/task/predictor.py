"""Runs a stored segmenter on decoded images, through the pipeline that scored it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image

from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.devices import images_at_once
from qd4v_core.errors import require
from qd4v_core.progress import without_bars
from qd4v_dense.data.sizing import Sizing
from qd4v_dense.inference.results import Legend, SegmentationResult
from qd4v_dense.pixels.probabilities import Calibrator, confidence_of
from qd4v_dense.pixels.task.sizing import override, size_step
from qd4v_dense.pixels.task.store import Segmenter
from qd4v_dense.pixels.tiles import MARGIN, STEP, Segmented
from qd4v_dense.seg.data.transforms import LOAD_IMAGE, as_loaded
from qd4v_dense.seg.samples import restore, tiled_masks

LOADING = (*LOAD_IMAGE, "LoadImageFromFile", "QDLoadMask", "LoadAnnotations")

_UNLIKE = 1.5  # times the usual training image's side, either way


class Predictor:
    """A result does not hold every class's probabilities, which would fill the memory with a long
    list of images. Only the latest image's are kept, and others are computed again when asked for.
    """

    def __init__(
        self, segmenter: Segmenter, tile: int | None = None, whole_scenes: bool | None = None
    ) -> None:
        valid = tile is None or (tile % STEP == 0 and tile >= 3 * MARGIN)
        require(valid, "--tile", tile, f"a multiple of {STEP}, and {3 * MARGIN} or more")
        dataset = segmenter.cfg.dataset
        self.model = segmenter.model.eval()
        self.tiling = replace(self.model.tiling, forced=tile)
        self.calibrator = Calibrator.of(segmenter.record.get("fit", {}))
        self.legend = Legend(list(dataset.classes), list(dataset.palette))
        self.bands, self.labels = bands_in(dataset), segmenter.labels
        steps = override(segmenter.cfg.test_dataloader.dataset.pipeline, whole_scenes)
        self.steps = [step for step in steps if step.type not in LOADING]
        self.size_step = size_step(steps)
        with DefaultScope.overwrite_default_scope("mmseg"):
            self.pipeline = Compose(self.steps)
        self._latest: tuple[Image.Image, torch.Tensor | None] | None = None

    def batch_size(self, size: tuple[int, int]) -> int:
        return images_at_once(size[0] * size[1], self.model.fuser.weights.device)

    def pack(self, image: Image.Image) -> dict[str, list[Any]]:
        return _batch([self.pipeline(as_loaded(image))])

    def __call__(self, images: Sequence[Image.Image]) -> list[SegmentationResult]:
        results = []
        for image, found in zip(images, self._segment(images), strict=True):
            self._latest = (image, found.probabilities)
            maps = (found.masks[-1].cpu().numpy(), found.confidence.cpu().numpy())
            remark = self._remark(max(image.size))
            results.append(
                SegmentationResult(image, self.legend, *maps, self._probabilities, remark)
            )
        return results

    def _probabilities(self, image: Image.Image) -> np.ndarray:
        latest = self._latest
        kept = latest[1] if latest and latest[0] is image else None
        if kept is None:
            with without_bars():
                (found,) = self._segment([image], keep_probabilities=True)
            kept = found.probabilities
        assert kept is not None
        return kept.cpu().numpy()

    @torch.no_grad()
    def _segment(
        self, images: Sequence[Image.Image], keep_probabilities: bool = False
    ) -> Iterator[Segmented]:
        def kind(packed: dict[str, Any]) -> tuple[torch.Size, bool]:
            size = packed["inputs"].shape[1:]
            return size, self.tiling.cuts(size, packed["data_samples"].ori_shape)

        packed = (self.pipeline(as_loaded(image)) for image in images)
        for (_, tiled), alike in groupby(packed, key=kind):
            if not tiled:
                yield from self._whole(list(alike))
                continue
            for own in alike:
                given = (self.model, own["inputs"], own["data_samples"], self.tiling)
                yield tiled_masks(*given, self.calibrator, keep_probabilities)

    def _whole(self, alike: list[Any]) -> Iterator[Segmented]:
        model = self.model
        count = self.batch_size(alike[0]["inputs"].shape[1:])
        for start in range(0, len(alike), count):
            data = model.data_preprocessor(_batch(alike[start : start + count]), False)
            for logits, own in zip(model.fused(data["inputs"]), data["data_samples"], strict=True):
                logits = restore(logits, own.metainfo, model.align_corners)
                mask, probabilities = self.calibrator.classify(logits)
                yield Segmented(mask[None], confidence_of(mask, probabilities), probabilities)

    def _remark(self, side: int) -> str:
        """What was done with an image whose longer side is unlike the training images'."""
        step = self.size_step
        if step is None:
            return ""
        if not step.get("learnt"):
            if side <= step.max_side:
                return ""
            return (
                f"were shrunk to {step.max_side} pixels, as this run does not record the scale "
                "that it learnt. Train it again to predict them in tiles."
            )
        sizing = Sizing(**step.learnt)
        if 1 / _UNLIKE < side / sizing.usual_side < _UNLIKE:
            return ""
        unlike = f"are far from the training images' {sizing.usual_side} pixels in size, and were"
        if sizing.whole_scenes:
            return (
                f"{unlike} resized to {sizing.seen_side} as whole scenes. If they are mosaics or "
                "crops at the training images' scale, pass --no-whole-scenes."
            )
        return (
            f"{unlike} predicted at the scale that was learnt, as mosaics or crops. If they show "
            "whole scenes at another resolution, pass --whole-scenes."
        )


def _batch(packed: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [own[key] for own in packed] for key in packed[0]}
