"""Runs a stored readout on decoded images."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from qd4v_tools.readout.model import Readout
from qd4v_tools.readout.results import ReadingOut

_VIEWS_AT_ONCE = 32
_PIXELS_AT_ONCE = 50_000_000


class Predictor(ReadingOut):
    def __init__(self, readout: Readout, device: torch.device) -> None:
        super().__init__(
            readout.kind, readout.names, readout.settings.bands_in_range, bool(readout.crops)
        )
        self.readout = readout
        readout.ensemble.eval().to(device)

    def batch_size(self, size: tuple[int, int]) -> int:
        views = _VIEWS_AT_ONCE // self.readout.view.count
        return max(1, min(views, _PIXELS_AT_ONCE // (size[0] * size[1])))

    def read_out(self, images: Sequence[Image.Image]) -> Iterator[np.ndarray]:
        views = torch.stack(list(map(self.readout.view, images)))
        batches = views.split(max(1, _VIEWS_AT_ONCE // self.readout.view.count))
        each = (self.readout.features_of(batch, self.readout.pooling.parts) for batch in batches)
        found = np.concatenate([self.readout.predict(features)[-1] for features in each])
        for image, values in zip(images, found, strict=True):
            if self.kind == "keypoints":  # which the heads give as fractions of the image
                yield values * np.array(image.size * (len(values) // 2), values.dtype)
            else:
                yield values
