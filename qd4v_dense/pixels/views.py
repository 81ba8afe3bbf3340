"""An image as the network is given it, and the way back from logits to the image's own pixels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from qd4v_core.models.features import Compute
from qd4v_dense.data.sizing import Sizing
from qd4v_dense.pixels.probabilities import Calibrator, confidence_of
from qd4v_dense.pixels.segmenter import ANEW, Segmenter
from qd4v_dense.pixels.tiles import Segmented, Tiling, Window, masks_by_tile


class View(NamedTuple):
    """`pixels` is RGB (3, h, w) from 0 to 255, and `size` the image's own height and width.
    `flipped` is the axis along which it was mirrored, if it was: -1 or -2.
    """

    pixels: Tensor
    size: tuple[int, int]
    flipped: int | None = None

    @property
    def area(self) -> int:
        """The larger of the image's own and what the network is given."""
        return max(self.size[0] * self.size[1], self.pixels[0].numel())

    def unflip(self, maps: Tensor) -> Tensor:
        return maps if self.flipped is None else maps.flip(self.flipped)

    def restore(self, logits: Tensor, align_corners: bool = False) -> Tensor:
        """Undoes any padding, the flip and the resizing, on (classes, h, w)."""
        _, height, width = self.pixels.shape
        logits = self.unflip(logits[:, :height, :width])
        if logits.shape[1:] == self.size:
            return logits
        return F.interpolate(logits[None], self.size, mode="bilinear", align_corners=align_corners)[
            0
        ]


class SizeLimit(NamedTuple):
    """Resizes images to the scale that a run has `learnt`. Without one, an image is shrunk to
    `max_side` if it is larger.
    """

    max_side: int
    learnt: Sizing | None = None

    def size_for(self, size: tuple[int, int]) -> tuple[int, int]:
        side = max(size)
        factor = self.learnt.factor(side) if self.learnt else min(1, self.max_side / side)
        return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def view_of(image: Image.Image, limit: SizeLimit | None = None) -> View:
    """Of an RGB image."""
    size = (image.height, image.width)
    if limit is not None:
        image = image.resize(limit.size_for(image.size), Image.Resampling.BILINEAR)
    return View(torch.from_numpy(np.ascontiguousarray(np.array(image).transpose(2, 0, 1))), size)


def mask_of(logits: Tensor) -> Tensor:
    return logits.max(dim=0).indices  # on a CPU, argmax can be ten times as slow


@torch.no_grad()
def segment_alike(
    model: Segmenter, views: Sequence[View], calibrator: Calibrator, compute: Compute = ANEW
) -> Iterator[Segmented]:
    """Whole and in one batch, so their pixels are of one size."""
    inputs = model.normalise(torch.stack([view.pixels for view in views]))
    for logits, view in zip(model.fused(inputs, compute), views, strict=True):
        mask, probabilities = calibrator.classify(view.restore(logits, model.align_corners))
        yield Segmented(mask[None], confidence_of(mask, probabilities), probabilities)


@torch.no_grad()
def segment_in_tiles(
    model: Segmenter,
    view: View,
    tiling: Tiling,
    calibrator: Calibrator | None = None,
    keep_probabilities: bool = False,
    compute: Compute = ANEW,
) -> Segmented:
    """Only a tile at a time is held as floats. With a `calibrator`, it gives the fusion's mask and
    confidence. Without one, it gives each branch's mask and then the fusion's.
    """

    def segment(window: Window) -> Iterator[Tensor]:
        tile = view.pixels[:, window[0], window[1]]
        inputs = model.normalise(tile[None])
        every = calibrator is None
        for logits in (
            model.all_logits(inputs, compute) if every else [model.fused(inputs, compute)]
        ):
            yield logits[0, :, : tile.shape[1], : tile.shape[2]]

    masks, confidence, kept = masks_by_tile(
        segment, view.pixels.shape[1:], view.size, tiling, calibrator, keep_probabilities
    )
    kept = None if kept is None else view.unflip(kept)
    return Segmented(view.unflip(masks), view.unflip(confidence), kept)


@torch.no_grad()
def every_mask(model: Segmenter, view: View, compute: Compute = ANEW) -> Tensor:
    """(branches + 1, H, W): each branch's, and then the fusion's."""
    if model.tiling.cuts(view.pixels.shape[1:], view.size):
        return segment_in_tiles(model, view, model.tiling, compute=compute).masks
    each = model.all_logits(model.normalise(view.pixels[None]), compute)
    return torch.stack([mask_of(view.restore(x[0], model.align_corners)) for x in each])
