"""A segmenter's part in ``qd4v audit`` and ``qd4v suggest``."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from PIL import Image
from torch.nn import functional as F

from qd4v_core.data.decoding.images import read_image
from qd4v_core.models.features import Compute
from qd4v_core.pipeline.coverage import GRID, Look, Regions, disagreement
from qd4v_core.pipeline.ranking import Suspect, side_by_side
from qd4v_core.pipeline.task import Audit
from qd4v_core.prediction.captions import draw_caption
from qd4v_core.progress import progress
from qd4v_dense.data.masks.layouts import Pair
from qd4v_dense.data.masks.overlays import mistakes, overlay, overlay_legend
from qd4v_dense.pixels.faults import Compared, find_faults, shrunk
from qd4v_dense.pixels.task.predictor import Predictor
from qd4v_dense.pixels.task.store import Configured

_SHOWN = 420
_MOST_PIXELS = 1 << 21
_TITLES = (
    "Labels",
    "Predicted out of fold",
    "Missed (yellow) and false (red) pixels of one class, and other differences (violet)",
)


def compare(segmenter: Configured, pairs: Sequence[Pair], compute: Compute) -> list[Compared]:
    """With the fusion's own confidence: a brief fold's calibration rests on too few images."""
    predictor = Predictor(replace(segmenter, record={}), compute=compute)
    each = []
    for pair in progress(pairs, "Predicting the fold"):
        (result,) = predictor([read_image(pair.image, predictor.bands)])
        each.append(shrunk(predictor.labels.read(pair), result.mask, result.confidence))
    return each


def audit_masks(
    segmenter: Configured, names: Sequence[str], pairs: Sequence[Pair], each: Sequence[Compared]
) -> Audit:
    labels = segmenter.labels
    rows = zip(names, find_faults(each, labels.classes), pairs, each, strict=True)
    suspects = [
        Suspect(name, finding, partial(_draw, segmenter, pair, compared))
        for name, finding, pair, compared in rows
    ]
    return Audit(suspects, _TITLES, overlay_legend(labels.classes, labels.palette))


def _draw(segmenter: Configured, pair: Pair, compared: Compared) -> Image.Image:
    image = read_image(pair.image, segmenter.bands)
    image.thumbnail((_SHOWN, _SHOWN))
    truth, found, labels = compared.truth, compared.found, segmenter.labels
    panels = [overlay(image, mask, labels.palette, labels.classes) for mask in (truth, found)]
    return side_by_side([*panels, draw_caption(*mistakes(image, truth, found, labels.classes))])


@torch.no_grad()
def look(predictor: Predictor, image: Image.Image) -> Look:
    inputs = predictor.model.normalise(predictor.view(image).pixels[None])
    if (scale := math.sqrt(_MOST_PIXELS / inputs.shape[2:].numel())) < 1:
        inputs = F.interpolate(inputs, scale_factor=scale, mode="area")
    regions = Regions(predictor.compute)
    heads = predictor.model.logits(inputs, compute=regions)
    each = [logits[0, :, ::4, ::4].softmax(dim=0) for _, logits in heads]
    doubt = disagreement(torch.stack(each)).cpu()
    return regions.with_doubt(F.adaptive_avg_pool2d(doubt[None], GRID).flatten())
