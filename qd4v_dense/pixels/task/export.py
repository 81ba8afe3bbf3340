"""A segmenter, with its preprocessing, as one graph."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from qd4v_core.data.decoding.bands import as_settings, bands_in
from qd4v_core.data.decoding.images import read_image
from qd4v_core.errors import InputError, all_at_once
from qd4v_core.exporting.job import INPUT, Outputs, Trial
from qd4v_core.exporting.loops import MAP_MARKS
from qd4v_core.exporting.resizing import bilinear
from qd4v_core.progress import log
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.sizing import Sizing
from qd4v_dense.exporting.pixel_tiles import in_tiles
from qd4v_dense.pixels.fusion import as_probabilities
from qd4v_dense.pixels.grids import resize
from qd4v_dense.pixels.probabilities import Calibrator
from qd4v_dense.pixels.scores import summarise, tally
from qd4v_dense.pixels.task.evaluation import find_data
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import load_segmenter

_TOLERANCE = 0.01


class ExportedSegmenter:
    def __init__(self, run: Path, whole_scenes: bool | None = None) -> None:
        self.run = run
        self.segmenter = load_segmenter(run)
        self.predictor = predictor = Predictor(self.segmenter, whole_scenes=whole_scenes)
        model, cfg = self.segmenter.model, self.segmenter.cfg
        steps = [step for step in predictor.steps if step.type != "PackSegInputs"]
        _require_exportable(run, model, steps)
        if model.test_cfg.mode != "whole":
            log.warning("The run slides windows, but the exported model reads images whole.")
        model.test_cfg.mode, model.backbone.amp = "whole", False
        module = _Traced(copy.deepcopy(model), steps[0] if steps else None, predictor.calibrator)
        self.module: nn.Module = module
        self.axes = dict.fromkeys((INPUT, "mask"), {0: "batch", 1: "height", 2: "width"})  # noqa: RUF024
        self.axes["probabilities"] = {0: "batch", 2: "height", 3: "width"}
        if module.tiled:
            self.axes.update({name: {} for name in MAP_MARKS})
        self.metadata = {"classes": list(cfg.dataset.classes), "palette": list(cfg.dataset.palette)}
        self.metadata |= as_settings(bands_in(cfg.dataset))

    def agrees(self, image: Image.Image, outputs: Outputs) -> bool:
        wanted, found = self.predictor([image])[0].probabilities, outputs["probabilities"][0]
        return found.shape == wanted.shape and np.abs(found - wanted).mean() <= _TOLERANCE

    def trial(self, data: Path | None) -> Trial:
        with all_at_once():
            dataset, found = find_data(self.segmenter, data, {})
            fit, unseen = found.splitter.for_trial(found.splits, self.segmenter.record, self.run)
        labels = self.segmenter.labels

        def score(pairs: Sequence[Pair], each: Iterable[Outputs]) -> float:
            tallies = [
                tally(torch.tensor(x["mask"]), torch.tensor(labels.read(pair)), len(labels.classes))
                for pair, x in zip(pairs, each, strict=True)
            ]
            return summarise(torch.stack(tallies).sum(dim=0))["mIoU"]

        bands = bands_in(dataset)
        return Trial(fit, unseen, lambda x: read_image(x.image, bands), score, "mIoU")


class _Traced(nn.Module):
    """RGB bytes (B, H, W, 3) to masks and probabilities. Only for tracing, where a size is a
    tensor, so nothing here may branch on one.
    """

    def __init__(
        self, model: Any, resizing: Mapping[str, Any] | None, calibrator: Calibrator
    ) -> None:
        super().__init__()
        self.model, self.resizing, self.calibrator = model, resizing, calibrator
        longest = _longest_side(resizing)
        self.tiled = longest is None or model.tiling.cuts((longest, longest))

    def forward(self, image: Any) -> tuple[Tensor, ...]:
        size, step = image.shape[1:3], self.resizing
        if step is not None:
            sides = _working_size(torch.stack(list(size)).double(), step).long()
            if step["type"] == "Resize":
                image = resize(image.permute(0, 3, 1, 2).float(), [sides[0], sides[1]])
                image = image.round().permute(0, 2, 3, 1)
            elif not _keeps_every_size(step):
                image = bilinear(image, sides)
        if self.tiled:
            logits, marks = in_tiles(self._segment, image, self.model.tiling)
        else:
            logits = self._segment(image)
        corners = self.model.align_corners
        logits = F.interpolate(logits, size, mode="bilinear", align_corners=corners)
        found = (logits.argmax(dim=1).byte(), as_probabilities(self.calibrator(logits)))
        return (*found, *marks) if self.tiled else found

    def _segment(self, image: Tensor) -> Tensor:
        steps = self.model.data_preprocessor
        return self.model.fused((image.permute(0, 3, 1, 2).float() - steps.mean) / steps.std)


def _sizing(step: Mapping[str, Any]) -> Sizing | None:
    return Sizing(**step["learnt"]) if step.get("learnt") else None


def _keeps_every_size(step: Mapping[str, Any]) -> bool:
    sizing = _sizing(step)
    return sizing is not None and not sizing.whole_scenes and sizing.factor(1) == 1


def _longest_side(step: Mapping[str, Any] | None) -> int | None:
    """Of any image after this step, if it has a limit."""
    if step is None:
        return None
    if step["type"] == "Resize":
        return int(np.max(step["scale"]))
    if (sizing := _sizing(step)) is None:
        return step["max_side"]
    return sizing.seen_side if sizing.whole_scenes else None


def _working_size(sides: Tensor, step: Mapping[str, Any]) -> Any:
    if step["type"] == "QDLimitSize":
        sizing, longer = _sizing(step), sides.max()
        factor = sizing.factor(longer) if sizing else (step["max_side"] / longer).clamp(max=1)
        return (sides * factor).float().round().clamp(min=1)
    scale = sides.new_tensor(step["scale"]).expand(2)
    if not step.get("keep_ratio"):
        return scale.flip(0)
    factor = torch.minimum(scale.max() / sides.max(), scale.min() / sides.min())
    return (sides * factor + 0.5).floor()


def _require_exportable(run: Path, model: Any, steps: Sequence[Any]) -> None:
    def known(step: Any) -> bool:
        plain = step.type == "Resize" and step.keys() <= {"type", "scale", "keep_ratio"}
        return plain or step.type == "QDLimitSize"

    if len(steps) > 1 or not all(map(known, steps)) or model.data_preprocessor.test_cfg:
        raise InputError(
            f"{run} prepares images in a way that cannot be exported. Train with no padding at "
            "test time, and at most one QDLimitSize or Resize (to a `scale`) in the test pipeline."
        )
