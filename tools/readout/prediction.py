"""Runs a stored readout on decoded images, and writes ``predictions.csv``."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from qd4v_core.data.decoding.bands import Bands
from qd4v_core.prediction.tables import header_of, rows_of
from qd4v_core.prediction.writer import Encoded, Entries, Named, Writer
from qd4v_core.reporting.reports import as_csv
from qd4v_dense.inference.results import Legend, ReadoutResult
from qd4v_tools.readout.features import features_of
from qd4v_tools.readout.store import Readout, warn_about_crops

_FIRST = ["file_name", "prediction"]
_VIEWS_AT_ONCE, _PIXELS_AT_ONCE = 32, 50_000_000


class Predictor:
    def __init__(self, readout: Readout, device: torch.device) -> None:
        warn_about_crops(readout)
        self.readout, self.device = readout, device
        self.bands: Bands | None = readout.settings.bands_in_range
        self.network, names = readout.ensemble.eval().to(device), readout.names
        # A keypoint's two targets are named after it, as in `nose x` and `nose y`.
        points = [name[:-2] for name in names[::2]] if readout.kind == "keypoints" else []
        self.legend = Legend(list(names), keypoints=points)

    def batch_size(self, size: tuple[int, int]) -> int:
        views = _VIEWS_AT_ONCE // self.readout.view.count
        return max(1, min(views, _PIXELS_AT_ONCE // (size[0] * size[1])))

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image]) -> list[ReadoutResult]:
        readout, found = self.readout, []
        dtype = readout.settings.dtype_on(self.device)
        views = torch.stack(list(map(readout.view, images)))
        for batch in views.split(max(1, _VIEWS_AT_ONCE // readout.view.count)):
            features = features_of(
                self.network, batch.to(self.device), readout.pooling.parts, dtype
            )
            found += list(
                readout.predict({part: x.cpu() for part, x in features.items()})[-1].numpy()
            )
        return [self._result(*pair) for pair in zip(images, found, strict=True)]

    def _result(self, image: Image.Image, own: np.ndarray) -> ReadoutResult:
        if self.readout.kind == "classes":
            return ReadoutResult(image, self.legend, int(own.argmax()), own)
        if self.readout.kind != "keypoints":
            return ReadoutResult(image, self.legend, values=own)
        points = own.reshape(-1, 2) * np.array(image.size, own.dtype)
        return ReadoutResult(image, self.legend, values=points.ravel(), keypoints=points)


class Table(Writer):
    shared = ("predictions.csv",)

    def __init__(self, legend: Legend, classifies: bool) -> None:
        self.legend, self.columns = legend, ["probability"] if classifies else legend.classes

    def encode(self, named: Named, result: ReadoutResult) -> Encoded:
        if result.label is not None and result.probabilities is not None:
            return Encoded(
                entry=[self.legend.classes[result.label], result.probabilities.max().item()]
            )
        assert result.values is not None
        values = result.values.tolist()
        return Encoded(entry=[values[0] if len(values) == 1 else str(values), *values])

    def finish(self, entries: Entries) -> list[Iterable[str]]:
        rows = chain([[*_FIRST, *self.columns]], ([name, *own] for name, own in entries()))
        return [(as_csv([row]) for row in rows)]

    def read(self, path: Path) -> Iterator[tuple[str, Any]]:
        return rows_of(path)

    def can_extend(self, path: Path) -> bool:
        return header_of(path) == [*_FIRST, *self.columns]

    def is_familiar(self, path: Path) -> bool:
        return path.read_bytes().startswith(",".join([*_FIRST, ""]).encode())
