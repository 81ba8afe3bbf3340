"""Runs a stored readout on decoded images."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from qd4v_tools.readout.features import features_of
from qd4v_tools.readout.results import ReadingOut
from qd4v_tools.readout.store import Readout

_VIEWS_AT_ONCE = 32
_PIXELS_AT_ONCE = 50_000_000


class Predictor(ReadingOut):
    def __init__(self, readout: Readout, device: torch.device) -> None:
        super().__init__(
            readout.kind, readout.names, readout.settings.bands_in_range, bool(readout.crops)
        )
        self.readout = readout
        self.device = device
        self.network = readout.ensemble.eval().to(device)

    def batch_size(self, size: tuple[int, int]) -> int:
        views = _VIEWS_AT_ONCE // self.readout.view.count
        return max(1, min(views, _PIXELS_AT_ONCE // (size[0] * size[1])))

    def read_out(self, images: Sequence[Image.Image]) -> Iterator[np.ndarray]:
        views = torch.stack(list(map(self.readout.view, images)))
        batches = views.split(max(1, _VIEWS_AT_ONCE // self.readout.view.count))
        found = np.concatenate([self._predict(batch) for batch in batches])
        for image, values in zip(images, found, strict=True):
            if self.kind == "keypoints":  # which the heads give as fractions of the image
                yield values * np.array(image.size * (len(values) // 2), values.dtype)
            else:
                yield values

    @torch.no_grad()
    def _predict(self, views: torch.Tensor) -> np.ndarray:
        readout = self.readout
        dtype = readout.settings.dtype_on(self.device)
        features = features_of(self.network, views.to(self.device), readout.pooling.parts, dtype)
        return readout.predict({part: x.cpu() for part, x in features.items()})[-1].numpy()
