"""A segmenter, with its preprocessing, as one graph."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.data.decoding.bands import bands_in
from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import InputError
from qd4v_core.exporting.loops import MAP_MARKS
from qd4v_core.exporting.resizing import bilinear
from qd4v_core.exporting.runtime import INPUT, Outputs
from qd4v_core.pipeline.task import Options
from qd4v_core.progress import log
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.exporting.pixel_tiles import in_tiles
from qd4v_dense.pixels.fusion import as_probabilities
from qd4v_dense.pixels.grids import resize
from qd4v_dense.pixels.probabilities import Calibrator
from qd4v_dense.pixels.scores import summarise, tally
from qd4v_dense.pixels.segmenter import Segmenter
from qd4v_dense.pixels.task.config_files import Config
from qd4v_dense.pixels.task.data import Masks
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.sizing import limit_in
from qd4v_dense.pixels.task.store import Configured
from qd4v_dense.pixels.views import SizeLimit

_TOLERANCE = 0.01


class ExportedSegmenter:
    def __init__(self, segmenter: Configured, flags: Options) -> None:
        self.labels = segmenter.labels
        self.predictor = Predictor(segmenter, whole_scenes=flags.get("whole_scenes"))
        model, steps = segmenter.model, self.predictor.steps
        _require_exportable(model, steps)
        if model.windows:
            log.warning("The run slides windows, but the exported model reads images whole.")
        model.windows = None
        model.backbone.amp = False
        traced = _Traced(copy.deepcopy(model), steps, self.predictor.calibrator)
        self.module: nn.Module = traced
        self.axes: Mapping[str, Mapping[int, str]] = {
            INPUT: {0: "batch", 1: "height", 2: "width"},
            "mask": {0: "batch", 1: "height", 2: "width"},
            "probabilities": {0: "batch", 2: "height", 3: "width"},
            **{name: {} for name in MAP_MARKS if traced.tiled},
        }
        self.metadata: Mapping[str, object] = self.predictor.metadata()

    def agrees(self, image: Image.Image, outputs: Outputs) -> bool:
        wanted, found = self.predictor([image])[0].probabilities, outputs["probabilities"][0]
        return found.shape == wanted.shape and np.abs(found - wanted).mean() <= _TOLERANCE

    def read(self, data: Masks, item: Pair) -> Image.Image:
        return read_image(item.image, bands_in(data.dataset))

    def score(self, data: Masks, items: Sequence[Pair], each: Iterable[Outputs]) -> float:
        classes = len(self.labels.classes)
        tallies = [
            tally(torch.tensor(outputs["mask"]), torch.tensor(self.labels.read(pair)), classes)
            for pair, outputs in zip(items, each, strict=True)
        ]
        return summarise(torch.stack(tallies).sum(dim=0))["mIoU"]


class _Traced(nn.Module):
    """RGB bytes (B, H, W, 3) to masks and probabilities. Only for tracing, where a size is a
    tensor, so nothing here may branch on one.
    """

    def __init__(self, model: Segmenter, steps: Sequence[Config], calibrator: Calibrator) -> None:
        super().__init__()
        self.model, self.steps, self.calibrator = model, steps, calibrator
        longest = _longest_side(steps)
        self.tiled = longest is None or model.tiling.cuts((longest, longest))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        size = image.shape[1:3]
        if limit := limit_in(self.steps):
            image = _limited(image, limit)
        elif self.steps:
            image = _resized(image, self.steps[0])
        if self.tiled:
            logits, marks = in_tiles(self._segment, image, self.model.tiling)
        else:
            logits = self._segment(image)
        corners = self.model.align_corners
        logits = F.interpolate(logits, size, mode="bilinear", align_corners=corners)
        found = (logits.argmax(dim=1).byte(), as_probabilities(self.calibrator(logits)))
        return (*found, *marks) if self.tiled else found

    def _segment(self, image: Tensor) -> Tensor:
        return self.model.fused(self.model.normalise(image.permute(0, 3, 1, 2)))


def _longest_side(steps: Sequence[Config]) -> int | None:
    """Of any image after these steps, if there is a limit."""
    if (limit := limit_in(steps)) is None:
        return int(np.max(steps[0]["scale"])) if steps else None
    if limit.learnt is None:
        return limit.max_side
    return limit.learnt.seen_side if limit.learnt.whole_scenes else None


def _limited(image: Any, limit: SizeLimit) -> Tensor:
    """As `view_of` does."""
    sizing = limit.learnt
    if sizing and not sizing.whole_scenes and sizing.factor(1) == 1:  # it keeps every size
        return image
    sides: Any = torch.stack(list(image.shape[1:3])).double()
    factor = sizing.factor(sides.max()) if sizing else (limit.max_side / sides.max()).clamp(max=1)
    return bilinear(image, (sides * factor).float().round().clamp(min=1).long())


def _resized(image: Any, step: Config) -> Tensor:
    """As mmcv's ``Resize`` does."""
    sides = torch.stack(list(image.shape[1:3])).double()
    scale = sides.new_tensor(step["scale"]).expand(2)
    if step.get("keep_ratio"):
        factor = torch.minimum(scale.max() / sides.max(), scale.min() / sides.min())
        size: Any = (sides * factor + 0.5).floor().long()
    else:
        size = scale.flip(0).long()
    return resize(image.permute(0, 3, 1, 2).float(), [size[0], size[1]]).round().permute(0, 2, 3, 1)


def _require_exportable(model: Segmenter, steps: Sequence[Options]) -> None:
    def known(step: Options) -> bool:
        plain = step["type"] == "Resize" and step.keys() <= {"type", "scale", "keep_ratio"}
        return plain or step["type"] == "QDLimitSize"

    if len(steps) > 1 or not all(map(known, steps)) or model.pads:
        raise InputError(
            "This run prepares images in a way that cannot be exported. Train with no padding at "
            "test time, and at most one QDLimitSize or Resize (to a `scale`) in the test pipeline."
        )
